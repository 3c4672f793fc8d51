/* See ranges.h. */
#include "sync/ranges.h"

/* The globals of PyTorch's module, if the program has imported that and is profiling. */
static PyObject *profiler(void) {
    static PyObject *module_name, *flag_name, *globals;
    if (!flag_name && !((module_name = PyUnicode_InternFromString("torch.autograd.profiler")) &&
                        (flag_name = PyUnicode_InternFromString("_is_profiler_enabled")))) {
        PyErr_Clear();
        return NULL;
    }
    if (!globals) {
        PyObject *module = PyDict_GetItemWithError(PyImport_GetModuleDict(), module_name);
        if (!module || !PyModule_Check(module)) return NULL;
        globals = Py_NewRef(PyModule_GetDict(module));
    }
    return PyDict_GetItemWithError(globals, flag_name) == Py_True ? globals : NULL;
}

PyObject *range_open(const char *name) {
    PyObject *globals = profiler();
    PyObject *maker = globals ? PyDict_GetItemString(globals, "record_function") : NULL;
    if (!maker) return NULL;
    PyObject *range = PyObject_CallFunction(maker, "s", name);
    if (range && CALL(range, "__enter__", "") == 0) return range;
    report_in_finaliser();
    Py_XDECREF(range);
    return NULL;
}

void range_close(PyObject *range) {
    PyObject *type, *error, *traceback;
    if (!range) return;
    PyErr_Fetch(&type, &error, &traceback);
    if (CALL(range, "__exit__", "OOO", Py_None, Py_None, Py_None) < 0) report_in_finaliser();
    Py_DECREF(range);
    PyErr_Restore(type, error, traceback);
}

/* A range for Python's `with`. It begins when it is made. */
typedef struct {
    PyObject_HEAD
    PyObject *range;
} Traced;

extern PyTypeObject *traced_type;

static PyObject *py_traced(PyObject *module, PyObject *name) {
    static PyObject *nothing;
    if (!profiler())
        return Py_XNewRef(nothing ? nothing : (nothing = PyType_GenericAlloc(traced_type, 0)));
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    Traced *self = text ? (Traced *)PyType_GenericAlloc(traced_type, 0) : NULL;
    if (self) self->range = range_open(text);
    return OBJECT(self);
}

static PyObject *traced_enter(PyObject *self, PyObject *unused) { Py_RETURN_NONE; }

static PyObject *traced_exit(Traced *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *range = self->range;
    self->range = NULL;
    range_close(range);
    Py_RETURN_NONE;
}

static void traced_dealloc(Traced *self) {
    range_close(self->range);
    free_instance(OBJECT(self));
}

PyMethodDef range_functions[] = {{"traced", py_traced, METH_O, NULL}, {0}};
static PyMethodDef traced_methods[] = {
    {"__enter__", traced_enter, METH_NOARGS, NULL}, {"__exit__", FAST(traced_exit), NULL}, {0}};

DEFINE_TYPE(traced, Traced, .name = IN_EXT("Traced"), .dealloc = traced_dealloc,
            .methods = traced_methods);
