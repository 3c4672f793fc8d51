/* See cell.h. */
#include "sync/cell.h"
#include "core/clock.h"
#include "core/watch.h"

int cell_await(Cell *cell, uint64_t value, const Deadline *deadline, Check check, void *object) {
    for (double start = 0;;) {
        unsigned failed = cell_failure(cell); /* read first: the value may rise just before */
        if (cell_value(cell) >= value) return REACHED;
        if (failed) return FAILED;
        if (start && (PyErr_CheckSignals() < 0 || (check && check(object) < 0))) return -1;
        double budget = deadline_left(deadline, SLICE), time = now();
        if (!budget) return LATE;
        if (!start) start = time;
        Py_BEGIN_ALLOW_THREADS
        cell_sleep(cell, value, budget, time - start);
        Py_END_ALLOW_THREADS
    }
}

PyObject *cell_object(PyObject *owner, SharedCell *shared, _Atomic uint64_t *word) {
    CellObject *self = (CellObject *)PyType_GenericAlloc(cell_type, 0);
    if (!self) return NULL;
    self->owner = Py_NewRef(owner);
    self->cell = (Cell){.shared = shared, .word = word};
    return OBJECT(self);
}

static PyObject *cell_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *owner;
    SharedCell *shared;
    _Atomic uint64_t *word = NULL;
    if (!PyArg_ParseTuple(args, "OO&|O&", &owner, as_address, &shared, as_address, &word))
        return NULL;
    return cell_object(owner, shared, word ? word : &shared->value);
}

static void cell_dealloc(CellObject *self) {
    Py_XDECREF(self->owner);
    free_instance(OBJECT(self));
}

static PyObject *py_value(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(cell_value(cell_in(self)));
}

static PyObject *py_failure(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLong(cell_failure(cell_in(self)));
}

static PyObject *py_promised(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(cell_promised(cell_in(self)));
}

static PyObject *py_ticket(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(atomic_fetch_add(&cell_in(self)->shared->tickets, 1) + 1);
}

static PyObject *py_raise_to(PyObject *self, PyObject *argument) {
    uint64_t value;
    if (!as_u64(argument, &value)) return NULL;
    return PyLong_FromUnsignedLongLong(cell_raise(cell_in(self), cell_in(self)->word, value));
}

static PyObject *py_promise(PyObject *self, PyObject *argument) {
    uint64_t value;
    if (!as_u64(argument, &value)) return NULL;
    cell_promise(cell_in(self), value);
    Py_RETURN_NONE;
}

static PyObject *py_set_writer(PyObject *self, PyObject *args) {
    int index, taken;
    if (!PyArg_ParseTuple(args, "ip", &index, &taken)) return NULL;
    if (index < 0 || index >= MAX_WRITERS)
        return PyErr_Format(PyExc_ValueError, "there is no writer %d", index);
    return PyBool_FromLong(atomic_exchange(&cell_in(self)->shared->writers[index], (uint8_t)taken));
}

static PyObject *py_wait(PyObject *self, PyObject *args) {
    uint64_t value;
    PyObject *timeout;
    Deadline deadline;
    if (!PyArg_ParseTuple(args, "O&O", as_u64, &value, &timeout)) return NULL;
    if (deadline_from(timeout, &deadline) < 0) return NULL;
    int outcome = cell_await(cell_in(self), value, &deadline, NULL, NULL);
    return outcome < 0 ? NULL : PyBool_FromLong(outcome == REACHED);
}

static PyObject *py_interrupt(PyObject *self, PyObject *unused) {
    cell_interrupt(cell_in(self));
    Py_RETURN_NONE;
}

static PyMethodDef cell_methods[] = {
    {"value", py_value, METH_NOARGS, NULL},
    {"failure", py_failure, METH_NOARGS, NULL},
    {"promised", py_promised, METH_NOARGS, NULL},
    {"ticket", py_ticket, METH_NOARGS, NULL},
    {"raise_to", py_raise_to, METH_O, NULL},
    {"promise", py_promise, METH_O, NULL},
    {"set_writer", py_set_writer, METH_VARARGS, NULL},
    {"wait", py_wait, METH_VARARGS, NULL},
    {"interrupt", py_interrupt, METH_NOARGS, NULL},
    {0},
};

DEFINE_TYPE(cell, CellObject, .name = IN_EXT("Cell"), .new = cell_new, .dealloc = cell_dealloc,
            .methods = cell_methods);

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
    cell_sleep(&cell, value, 1e18, 0);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyMethodDef word_functions[] = {
    {"store_word", store_word, METH_VARARGS, NULL},
    {"load_word", load_word, METH_O, NULL},
    {"await_word", await_word, METH_VARARGS, NULL},
    {0},
};
