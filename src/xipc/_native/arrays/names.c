/* Looking at a running function's variables, without keeping their values alive. */
#include "binding.h"

#define OPTIMIZED 1 /* CO_OPTIMIZED: its variables are not in a dict */

/* The variables that `f_locals` copies for that code. A loop asks about the same again and again.
 */
static PyObject *variables_of(PyObject *code) {
    static PyObject *last, *variables;
    static const char *const kinds[] = {"co_varnames", "co_cellvars", "co_freevars"};
    if (code == last) return Py_NewRef(variables);
    uint64_t flags;
    PyObject *all = u64_attribute(code, "co_flags", &flags) ? PyTuple_New(0) : NULL;
    for (int i = 0; all && flags & OPTIMIZED && i < 3; i++) {
        PyObject *more = attribute(code, kinds[i]);
        REPLACE(all, more ? PySequence_Concat(all, more) : NULL);
        Py_XDECREF(more);
    }
    if (!all) return NULL;
    void *before[] = {last, variables};
    last = Py_NewRef(code);
    variables = Py_NewRef(all);
    release_all(before, 2);
    return all;
}

/* Before Python 3.13, `f_locals` copies a function's variables, and the copies stay alive. With a
 * third reference, beside the frame's and the caller's, the function has kept its `locals()`. */
static int drop_copies(PyObject *frame, PyObject *locals) {
    if (!PyDict_CheckExact(locals) || Py_REFCNT(locals) > 2) return 0;
    PyObject *code = OBJECT(PyFrame_GetCode((PyFrameObject *)frame));
    PyObject *variables = variables_of(code);
    for (Py_ssize_t i = 0; variables && i < PyTuple_Size(variables); i++) {
        PyObject *name = PyTuple_GetItem(variables, i);
        if (PyDict_GetItem(locals, name)) PyDict_DelItem(locals, name);
    }
    Py_DECREF(code);
    return discard(variables);
}

static PyObject *locals_of(PyObject *frame) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("f_locals"))) return NULL;
    return PyObject_GetAttr(frame, name);
}

static PyObject *drop_snapshot(PyObject *module, PyObject *frame) {
    PyObject *locals = locals_of(frame);
    const int result = locals ? drop_copies(frame, locals) : -1;
    Py_XDECREF(locals);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

/* (frame, value): whether one of that frame's variables is bound to the value. */
static PyObject *binds(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    PyObject *locals = expect_arguments(count, 2) ? locals_of(args[0]) : NULL;
    PyObject *values = locals ? PyMapping_Values(locals) : NULL;
    int found = 0;
    for (Py_ssize_t i = 0; values && !found && i < PyList_Size(values); i++)
        found = PyList_GetItem(values, i) == args[1];
    const int result = discard(values) < 0 ? -1 : drop_copies(args[0], locals);
    Py_XDECREF(locals);
    return result < 0 ? NULL : PyBool_FromLong(found);
}

PyMethodDef name_functions[] = {
    {"drop_snapshot", drop_snapshot, METH_O, NULL},
    {"binds", FAST(binds), NULL},
    {0},
};
