/* Loop: the base of an iterator that learns how its `for` loop has ended.
 *
 * A loop drops its iterator after `break` and after an exception alike. Python hides that exception
 * from `__del__` and from a generator's clean-up, so only C can see it. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    PyObject *held;       /* what the loop's body has now; its `__exit__` ends it */
    PyObject *take, *end; /* what gives the next, and the exception by which it ends the loop */
} Loop;

static int end_held(Loop *self, PyObject *error) {
    PyObject *held = self->held;
    if (!held) return 0;
    self->held = NULL;
    PyObject *type = error == Py_None ? Py_None : OBJECT(Py_TYPE(error));
    const int result = CALL(held, "__exit__", "OOO", type, error, Py_None);
    Py_DECREF(held);
    return result;
}

static PyObject *py_end_held(PyObject *self, PyObject *unused) {
    return end_held((Loop *)self, Py_None) < 0 ? NULL : Py_NewRef(Py_None);
}

/* This has no Python frame, so no traceback can keep the iterator beyond its loop. */
static PyObject *py_advance(PyObject *object, PyObject *unused) {
    Loop *self = (Loop *)object;
    if (end_held(self, Py_None) < 0) return NULL;
    PyObject *held = self->take ? PyObject_CallNoArgs(self->take) : NULL;
    if (held) REPLACE(self->held, Py_NewRef(held));
    else if (!self->take || PyErr_ExceptionMatches(self->end)) PyErr_SetNone(PyExc_StopIteration);
    return held;
}

static int loop_init(Loop *self, PyObject *args, PyObject *kwargs) {
    PyObject *take = NULL, *end = PyExc_StopIteration;
    if (!PyArg_ParseTuple(args, "|OO", &take, &end)) return -1;
    REPLACE(self->end, Py_NewRef(end));
    REPLACE(self->take, Py_XNewRef(take));
    return 0;
}

static void loop_dealloc(Loop *self) {
    if (self->held && Py_IsInitialized()) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        PyObject *cause = cause_of_dropping(&type, &error, &traceback);
        if (!cause || end_held(self, cause) < 0) report_in_finaliser();
        Py_XDECREF(cause);
        PyErr_Restore(type, error, traceback);
    }
    RELEASE(self->held, self->take, self->end);
    free_instance(OBJECT(self));
}

static PyMethodDef loop_methods[] = {
    {"advance", py_advance, METH_NOARGS, NULL}, {"end_held", py_end_held, METH_NOARGS, NULL}, {0}};
static PyMemberDef loop_members[] = {{"held", T_OBJECT_EX, offsetof(Loop, held), 0, NULL}, {0}};

DEFINE_TYPE(loop, Loop, .name = IN_EXT("Loop"), .init = loop_init, .dealloc = loop_dealloc,
            .methods = loop_methods, .members = loop_members);
