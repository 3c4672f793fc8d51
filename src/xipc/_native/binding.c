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

PyObject *none_if_refused(void) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) || PyErr_ExceptionMatches(PyExc_ValueError))
        PyErr_Clear();
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

void report_in_finaliser(void) {
    if (!PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) return PyErr_WriteUnraisable(NULL);
    PyErr_Clear();
    PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), PyExc_KeyboardInterrupt);
}

PyObject *cause_of_dropping(PyObject **type, PyObject **error, PyObject **traceback) {
    PyErr_NormalizeException(type, error, traceback);
    return *error ? Py_NewRef(*error) : PyObject_CallNoArgs(PyExc_GeneratorExit);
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

int u64_attribute(PyObject *object, const char *name, uint64_t *out) {
    PyObject *number = attribute(object, name);
    const int ok = number && as_u64(number, out);
    Py_XDECREF(number);
    return ok;
}

PyObject *dict_of(const Named *numbers) {
    PyObject *dict = PyDict_New();
    for (; dict && numbers->name; numbers++) {
        PyObject *value = PyLong_FromUnsignedLongLong(numbers->value);
        if (!value || PyDict_SetItemString(dict, numbers->name, value) < 0) Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

int parse_fields(PyObject *dict, const char *format, char **names, ...) {
    PyObject *none = expect_type(dict, &PyDict_Type) ? PyTuple_New(0) : NULL;
    va_list places;
    va_start(places, names);
    const int ok = none && PyArg_VaParseTupleAndKeywords(none, dict, format, names, places);
    va_end(places);
    Py_XDECREF(none);
    return ok;
}

PyObject *call_method(PyObject *object, const char *name, PyObject *arguments) {
    PyObject *method = arguments ? attribute(object, name) : NULL;
    PyObject *result = method ? PyObject_CallObject(method, arguments) : NULL;
    RELEASE(method, arguments);
    return result;
}
