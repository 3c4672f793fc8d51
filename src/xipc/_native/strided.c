/* Gathering and scattering a strided array on the CPU. */
#include "native.h"

#define MAX_DIMENSIONS 64

static PyObject *copy_strided(PyObject *module, PyObject *args) {
    char *packed, *array;
    long long nbytes, itemsize, first, sizes[MAX_DIMENSIONS], steps[MAX_DIMENSIONS];
    long long index[MAX_DIMENSIONS];
    int gather;
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(args, "O&O&LpLLO!O!", as_address, &packed, as_address, &array, &nbytes,
                          &gather, &itemsize, &first, &PyTuple_Type, &shape, &PyTuple_Type,
                          &strides))
        return NULL;
    Py_ssize_t ndim = PyTuple_Size(shape);
    if (ndim > MAX_DIMENSIONS || ndim != PyTuple_Size(strides) || itemsize <= 0)
        return PyErr_Format(PyExc_ValueError, "not a layout");
    for (Py_ssize_t d = ndim - 1; d >= 0; d--) {
        sizes[d] = PyLong_AsLongLong(PyTuple_GetItem(shape, d));
        steps[d] = PyLong_AsLongLong(PyTuple_GetItem(strides, d));
        if (PyErr_Occurred()) return NULL;
        if (sizes[d] <= 0) Py_RETURN_NONE;
        index[d] = first % sizes[d], first /= sizes[d];
        array += index[d] * steps[d];
    }
    Py_BEGIN_ALLOW_THREADS
    for (char *end = packed + nbytes - nbytes % itemsize; packed < end; packed += itemsize) {
        memcpy(gather ? packed : array, gather ? array : packed, (size_t)itemsize);
        for (Py_ssize_t d = ndim - 1; d >= 0; d--) {
            array += steps[d];
            if (++index[d] < sizes[d]) break;
            array -= steps[d] * sizes[d], index[d] = 0;
        }
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyMethodDef strided_functions[] = {
    {"copy_strided", copy_strided, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
