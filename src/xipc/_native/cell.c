/* Atomic access to a signal's cell, and waiting for it without the GIL. */
#include "native.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A GPU's write wakes no futex, so a sleeper polls. It polls closely once the write has been
 * promised; otherwise the polling is only there for kernels and graph replays. */
#define SPIN 60e-6
#define SPIN_PROMISED 400e-6
#define NAP_SHORTEST 30e-6
#define NAP_LONGEST 10e-3
#define NAP_LONGEST_PROMISED 1e-3

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

static void wake(SharedCell *shared) {
    atomic_fetch_add(&shared->wakes, 1);
    if (atomic_load(&shared->sleepers))
        syscall(SYS_futex, &shared->wakes, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static uint64_t raise_to(_Atomic uint64_t *word, uint64_t value) {
    uint64_t seen = atomic_load(word);
    while (seen < value && !atomic_compare_exchange_weak(word, &seen, value)) {}
    return seen;
}

/* The word is read first: whatever was written after a failure is then overruled. */
static uint64_t good_value(const Cell *cell) {
    uint64_t value = atomic_load(cell->word);
    uint64_t verdict = atomic_load(&cell->shared->verdict);
    return verdict ? verdict & (POISON - 1) : value;
}

void cell_fail(Cell *cell, unsigned cause) {
    uint64_t healthy = 0, value = atomic_load(cell->word);
    if (value >= POISON) value = POISON - 1;
    atomic_compare_exchange_strong(&cell->shared->verdict, &healthy, (uint64_t)cause << 62 | value);
    atomic_store(cell->word, POISON);
    wake(cell->shared);
}

static int settled(const Cell *cell, uint64_t value) {
    return atomic_load(cell->word) >= value || atomic_load(&cell->shared->verdict);
}

/* Returns when the wait is settled or `budget` seconds have passed. */
static void await_cell(const Cell *cell, uint64_t value, double budget, double waited) {
    SharedCell *shared = cell->shared;
    const double start = now();
    double since = start - waited;
    int promised = atomic_load(&shared->promised) >= value;
    for (;;) {
        uint32_t wakes = atomic_load(&shared->wakes);
        double time = now(), left = start + budget - time;
        if (settled(cell, value) || left <= 0) return;
        if (!promised && atomic_load(&shared->promised) >= value) promised = 1, since = time;
        if (time - since < (promised ? SPIN_PROMISED : SPIN)) {
            sched_yield(); /* the writer may need this very core */
            continue;
        }
        double nap = (time - since) / 8, longest = promised ? NAP_LONGEST_PROMISED : NAP_LONGEST;
        if (nap < NAP_SHORTEST) nap = NAP_SHORTEST;
        if (nap > longest) nap = longest;
        if (nap > left) nap = left;
        struct timespec span = {0, (long)(nap * 1e9)};
        atomic_fetch_add(&shared->sleepers, 1);
        syscall(SYS_futex, &shared->wakes, FUTEX_WAIT, wakes, &span, NULL, 0);
        atomic_fetch_sub(&shared->sleepers, 1);
    }
}

static PyObject *cell_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *owner;
    void *shared, *word = NULL;
    if (!PyArg_ParseTuple(args, "OO&|O&", &owner, as_address, &shared, as_address, &word))
        return NULL;
    Cell *self = (Cell *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = Py_NewRef(owner);
    self->shared = shared;
    self->word = word ? word : &self->shared->value;
    return (PyObject *)self;
}

static void cell_dealloc(PyObject *self) {
    Py_XDECREF(((Cell *)self)->owner);
    free_instance(self);
}

static PyObject *cell_value(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(good_value((Cell *)self));
}

static PyObject *cell_failure(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(atomic_load(&((Cell *)self)->shared->verdict) >> 62);
}

static PyObject *cell_promised(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(atomic_load(&((Cell *)self)->shared->promised));
}

static PyObject *cell_ticket(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(atomic_fetch_add(&((Cell *)self)->shared->tickets, 1) + 1);
}

static PyObject *raise_and_wake(Cell *cell, _Atomic uint64_t *word, PyObject *argument) {
    uint64_t value = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    uint64_t before = raise_to(word, value);
    wake(cell->shared);
    return PyLong_FromUnsignedLongLong(before);
}

static PyObject *cell_raise_to(PyObject *self, PyObject *value) {
    return raise_and_wake((Cell *)self, ((Cell *)self)->word, value);
}

static PyObject *cell_promise(PyObject *self, PyObject *value) {
    return raise_and_wake((Cell *)self, &((Cell *)self)->shared->promised, value);
}

static PyObject *cell_set_writer(PyObject *self, PyObject *args) {
    int index, taken;
    if (!PyArg_ParseTuple(args, "ip", &index, &taken)) return NULL;
    if (index < 0 || index >= MAX_WRITERS) return PyErr_Format(PyExc_ValueError, "no writer_id %d", index);
    return PyBool_FromLong(atomic_exchange(&((Cell *)self)->shared->writers[index], (uint8_t)taken));
}

static PyObject *cell_wait(PyObject *self, PyObject *args) {
    unsigned long long value;
    double budget, waited;
    if (!PyArg_ParseTuple(args, "Kdd", &value, &budget, &waited)) return NULL;
    if (!settled((Cell *)self, value)) {
        Py_BEGIN_ALLOW_THREADS
        await_cell((Cell *)self, value, budget, waited);
        Py_END_ALLOW_THREADS
    }
    return PyBool_FromLong(good_value((Cell *)self) >= value);
}

static PyMethodDef cell_methods[] = {
    {"value", cell_value, METH_NOARGS, NULL},
    {"failure", cell_failure, METH_NOARGS, NULL},
    {"promised", cell_promised, METH_NOARGS, NULL},
    {"ticket", cell_ticket, METH_NOARGS, NULL},
    {"raise_to", cell_raise_to, METH_O, NULL},
    {"promise", cell_promise, METH_O, NULL},
    {"set_writer", cell_set_writer, METH_VARARGS, NULL},
    {"wait", cell_wait, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot cell_slots[] = {
    {Py_tp_new, cell_new}, {Py_tp_dealloc, cell_dealloc}, {Py_tp_methods, cell_methods}, {0, NULL},
};

PyType_Spec cell_spec = {"xipc._native.ext.Cell", sizeof(Cell), 0, Py_TPFLAGS_DEFAULT, cell_slots};

/* A bare word, for the host backend's streams and a channel's control memory. */

static PyObject *store_word(PyObject *module, PyObject *args) {
    _Atomic uint64_t *word;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "O&K", as_address, &word, &value)) return NULL;
    atomic_store(word, value);
    Py_RETURN_NONE;
}

static PyObject *load_word(PyObject *module, PyObject *address) {
    _Atomic uint64_t *word;
    return as_address(address, &word) ? PyLong_FromUnsignedLongLong(atomic_load(word)) : NULL;
}

static PyObject *await_word(PyObject *module, PyObject *args) {
    _Atomic uint64_t *word;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "O&K", as_address, &word, &value)) return NULL;
    SharedCell private = {.promised = value};
    Cell cell = {.shared = &private, .word = word};
    Py_BEGIN_ALLOW_THREADS
    await_cell(&cell, value, 1e18, 0);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyMethodDef word_functions[] = {
    {"store_word", store_word, METH_VARARGS, NULL},
    {"load_word", load_word, METH_O, NULL},
    {"await_word", await_word, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
