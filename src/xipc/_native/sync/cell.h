/* Cell: a cell of core/cell.h as a Python object, and waiting for it with a deadline. */
#pragma once

#include "core/cell.h"
#include "sync/deadline.h"

typedef struct {
    PyObject_HEAD
    PyObject *owner; /* keeps the page mapped */
    Cell cell;
} CellObject;

extern PyTypeObject *cell_type;
static inline Cell *cell_in(PyObject *object) { return &((CellObject *)object)->cell; }
PyObject *cell_object(PyObject *owner, SharedCell *shared, _Atomic uint64_t *word);

/* Raises, and returns -1, if a wait is to end because its object was closed. */
typedef int (*Check)(void *object);
enum { REACHED, FAILED, LATE };
int cell_await(Cell *cell, uint64_t value, const Deadline *deadline, Check check, void *object);
