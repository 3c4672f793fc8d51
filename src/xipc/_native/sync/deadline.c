/* A call's time-out, as C keeps it. */
#include "sync/deadline.h"
#include "core/clock.h"

#include <math.h>

static int read_seconds(PyObject *object, const char *name, double *out) {
    PyObject *number = attribute(object, name);
    if (number) *out = PyFloat_AsDouble(number);
    return discard(number) < 0 || PyErr_Occurred() ? -1 : 0;
}

int deadline_from(PyObject *timeout, Deadline *deadline) {
    if (timeout == Py_None) {
        *deadline = (Deadline){0, INFINITY};
        return 0;
    }
    if (PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout)) {
        *deadline = (Deadline){now(), PyFloat_AsDouble(timeout)};
        if (deadline->timeout >= 0) return 0;
        PyErr_Clear();
    }
    /* Python's Deadline takes the other kinds of number, and says what is wrong with the rest. */
    PyObject *made = OBJECT(Py_TYPE(timeout)) == linked.deadline
                         ? Py_NewRef(timeout)
                         : PyObject_CallFunctionObjArgs(linked.deadline, timeout, NULL);
    int failed = !made || read_seconds(made, "start", &deadline->start) ||
                 read_seconds(made, "timeout", &deadline->timeout);
    Py_XDECREF(made);
    return -failed;
}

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
