#ifndef XIPC_NATIVE_H
#define XIPC_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

/* Above every legal value, and still positive for CUDA's signed comparison. */
#define POISON (UINT64_C(1) << 62)
#define MAX_WRITERS 448

/* One signal in a shared page. This layout is a released format: see docs/formats.md. */
typedef struct {
    _Atomic uint64_t value;
    _Atomic uint64_t verdict;  /* 0, or cause << 62 | the last good value */
    _Atomic uint64_t promised; /* the highest value submitted to any stream */
    _Atomic uint64_t tickets;  /* how many records an event has begun */
    _Atomic uint32_t wakes;    /* the futex */
    _Atomic uint32_t sleepers;
    uint8_t reserved[24];
    _Atomic uint8_t writers[MAX_WRITERS]; /* 1 while that importer may write */
} SharedCell;

_Static_assert(sizeof(SharedCell) == 512, "the cell layout is fixed");

typedef struct {
    PyObject_HEAD
    PyObject *owner; /* keeps the page mapped */
    SharedCell *shared;
    _Atomic uint64_t *word; /* &shared->value, unless the vendor supplies the word */
} Cell;

extern PyObject *cell_type;
extern PyType_Spec cell_spec, guard_spec;
extern PyMethodDef word_functions[], dlpack_functions[], strided_functions[];

void cell_fail(Cell *cell, unsigned cause);
int guard_setup(void);

/* An "O&" converter for an address. */
int as_address(PyObject *object, void *out);
void free_instance(PyObject *self);

#endif
