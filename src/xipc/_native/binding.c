/* The helpers of binding.h. */
#include "binding.h"

struct Linked linked;
unsigned forks;

void release_all(void **objects, size_t count) {
    for (size_t i = 0; i < count; i++) Py_XDECREF(OBJECT(objects[i]));
}

PyObject *none_unless_interrupted(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    Py_RETURN_NONE;
}

int as_address(PyObject *object, void *out) {
    *(void **)out = PyLong_AsVoidPtr(object);
    return *(void **)out || !PyErr_Occurred();
}

int as_u64(PyObject *object, void *out) {
    *(uint64_t *)out = PyLong_AsUnsignedLongLong(object);
    return *(uint64_t *)out != UINT64_MAX || !PyErr_Occurred();
}

int expect_arguments(Py_ssize_t given, Py_ssize_t count) {
    if (given != count) PyErr_Format(PyExc_TypeError, "expected %zd arguments", count);
    return given == count;
}

int expect_type(PyObject *object, PyTypeObject *type) {
    if (PyObject_TypeCheck(object, type)) return 1;
    PyErr_Format(PyExc_TypeError, "expected %R, not %R", type, Py_TYPE(object));
    return 0;
}

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(OBJECT(type));
}

int discard(PyObject *result) {
    Py_XDECREF(result);
    return result ? 0 : -1;
}

int fail(PyObject *type, const char *format, ...) {
    va_list values;
    va_start(values, format);
    PyErr_FormatV(type, format, values);
    va_end(values);
    return -1;
}

int raise_made(PyObject *exception) {
    if (exception) PyErr_SetObject(OBJECT(Py_TYPE(exception)), exception);
    Py_XDECREF(exception);
    return -1;
}

PyObject *attribute(PyObject *object, const char *name) {
    PyObject *interned = PyUnicode_InternFromString(name);
    PyObject *value = interned ? PyObject_GetAttr(object, interned) : NULL;
    Py_XDECREF(interned);
    return value;
}

PyObject *call_method(PyObject *object, const char *name, PyObject *arguments) {
    PyObject *method = arguments ? attribute(object, name) : NULL;
    PyObject *result = method ? PyObject_CallObject(method, arguments) : NULL;
    RELEASE(method, arguments);
    return result;
}
