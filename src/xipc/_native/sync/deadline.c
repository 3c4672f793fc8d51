/* A call's time-out, as C keeps it. */
#include "sync/deadline.h"
#include "core/clock.h"

#include <math.h>

/* The base of Python's Deadline, of which every call makes one. */
typedef struct {
    PyObject_HEAD
    Deadline is;
} TimeLimit;

extern PyTypeObject *time_limit_type;

int deadline_from(PyObject *timeout, Deadline *deadline) {
    if (timeout == Py_None) {
        *deadline = (Deadline){0, INFINITY};
        return 0;
    }
    if (PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout)) {
        *deadline = (Deadline){now(), PyFloat_AsDouble(timeout)};
        if (deadline->timeout >= 0) return 0;
        PyErr_Clear();
    } else if (PyObject_TypeCheck(timeout, time_limit_type)) {
        *deadline = ((TimeLimit *)timeout)->is;
        return 0;
    }
    /* Python takes the other kinds of number, and says what is wrong with the rest. */
    if (discard(PyObject_CallFunction(linked.seconds, "sO", "timeout", timeout)) < 0) return -1;
    *deadline = (Deadline){now(), PyFloat_AsDouble(timeout)};
    return PyErr_Occurred() ? -1 : 0;
}

/* (timeout, start=None) */
static int time_limit_init(TimeLimit *self, PyObject *args, PyObject *unused) {
    PyObject *timeout, *start = Py_None;
    if (!PyArg_UnpackTuple(args, "Deadline", 1, 2, &timeout, &start) ||
        deadline_from(timeout, &self->is) < 0)
        return -1;
    if (start != Py_None) self->is.start = PyFloat_AsDouble(start);
    else if (timeout == Py_None) self->is.start = now();
    return PyErr_Occurred() ? -1 : 0;
}

static PyMemberDef time_limit_members[] = {
    {"start", T_DOUBLE, offsetof(TimeLimit, is.start), READONLY, NULL},
    {"timeout", T_DOUBLE, offsetof(TimeLimit, is.timeout), READONLY, NULL},
    {0},
};

DEFINE_TYPE(time_limit, TimeLimit, .name = IN_EXT("TimeLimit"), .init = time_limit_init,
            .dealloc = free_instance, .members = time_limit_members);

double deadline_left(const Deadline *deadline, double at_most) {
    double left = deadline->start + deadline->timeout - now();
    return left < 0 ? 0 : left < at_most ? left : at_most;
}

PyObject *deadline_object(const Deadline *deadline) {
    return PyObject_CallFunction(linked.deadline, "dd", deadline->timeout, deadline->start);
}

int timed_out(const Deadline *deadline, PyObject *awaited) {
    PyObject *object = awaited ? deadline_object(deadline) : NULL;
    if (object) RAISE(object, "error", "O", awaited);
    RELEASE(object, awaited);
    return -1;
}
