/* The module itself, and the helpers that every file uses. */
#include "native.h"

#include <pthread.h>

struct Linked linked;
unsigned forks;
#define DEFINE_TYPE(name) PyTypeObject *name##_type;
TYPES(DEFINE_TYPE)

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

static PyObject *link_python(PyObject *module, PyObject *args, PyObject *kwargs) {
    PyObject *value;
#define TAKE(name)                                                                                 \
    if (kwargs && (value = PyDict_GetItemString(kwargs, #name)))                                   \
        REPLACE(linked.name, Py_NewRef(value));
    LINKED(TAKE)
    Py_RETURN_NONE;
}

static void count_fork(void) { forks++; }

static PyMethodDef module_functions[] = {
    {"link", (PyCFunction)(void (*)(void))link_python, METH_VARARGS | METH_KEYWORDS, NULL},
    {NULL, NULL, 0, NULL},
};

static int fill(PyObject *module) {
    PyMethodDef *functions[] = {module_functions,   word_functions,   dlpack_functions,
                                cpu_copy_functions, layout_functions, tree_functions,
                                stall_functions,    host_functions,   import_functions,
                                meta_functions,     pack_functions,   queue_functions};
#define ADD_TYPE(name)                                                                             \
    name##_type = (PyTypeObject *)PyType_FromSpec(&name##_spec);                                   \
    if (!name##_type || PyModule_AddType(module, name##_type) < 0) return -1;
    TYPES(ADD_TYPE)
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (PyModule_AddFunctions(module, functions[i]) < 0) return -1;
    /* Forks take the mutexes in the reverse of this order, and the guards' comes first. */
    if (pthread_atfork(NULL, NULL, count_fork) || stall_setup() || watch_setup() || guard_setup())
        return PyErr_NoMemory(), -1;
    if (PyModule_AddIntConstant(module, "CELL_BYTES", sizeof(SharedCell)) < 0) return -1;
    return PyModule_AddIntConstant(module, "MAX_WRITERS", MAX_WRITERS);
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext", .m_size = -1};

PyMODINIT_FUNC PyInit_ext(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && fill(module) < 0) Py_CLEAR(module);
    return module;
}
