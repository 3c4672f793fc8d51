#include "native.h"

PyObject *cell_type;

int as_address(PyObject *object, void *out) {
    *(void **)out = PyLong_AsVoidPtr(object);
    return !PyErr_Occurred();
}

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext", .m_size = -1};

PyMODINIT_FUNC PyInit_ext(void) {
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    cell_type = PyType_FromSpec(&cell_spec);
    PyObject *guard_type = cell_type ? PyType_FromSpec(&guard_spec) : NULL;
    if (!guard_type || guard_setup() < 0 ||
        PyModule_AddObjectRef(module, "Cell", cell_type) < 0 ||
        PyModule_AddObjectRef(module, "Guard", guard_type) < 0 ||
        PyModule_AddFunctions(module, word_functions) < 0 ||
        PyModule_AddFunctions(module, dlpack_functions) < 0 ||
        PyModule_AddFunctions(module, strided_functions) < 0 ||
        PyModule_AddIntConstant(module, "CELL_BYTES", sizeof(SharedCell)) < 0 ||
        PyModule_AddIntConstant(module, "MAX_WRITERS", MAX_WRITERS) < 0)
        Py_CLEAR(module);
    Py_XDECREF(guard_type);
    return module;
}
