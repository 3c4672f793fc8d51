/* Which bytes a shape and its strides reach. Python caches layouts, but shapes that change with
 * every item miss that cache, so this is in C. */
#include "arrays/layout.h"

#define LIMIT ((__int128)1 << 62)

int read_sizes(PyObject *tuple, Py_ssize_t count, int64_t *sizes) {
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *number = PyTuple_GetItem(tuple, i);
        if (!number || ((sizes[i] = PyLong_AsLongLong(number)) == -1 && PyErr_Occurred())) return 0;
    }
    return 1;
}

PyObject *sizes_tuple(const int64_t *sizes, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++) {
        PyObject *size = PyLong_FromLongLong(sizes[i]);
        if (!size || PyTuple_SetItem(tuple, i, size) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static __int128 whole_bytes(__int128 elements, long long bits) { return (elements * bits + 7) / 8; }

/* The fields of a Layout, from its dtype, shape, and strides or None. */
static PyObject *measure(PyObject *module, PyObject *args) {
    PyObject *dtype, *shape, *strides;
    int code, width, lanes;
    int64_t sizes[MAX_DIMENSIONS], steps[MAX_DIMENSIONS], dense[MAX_DIMENSIONS];
    if (!PyArg_ParseTuple(args, "OO!O", &dtype, &PyTuple_Type, &shape, &strides)) return NULL;
    if (!PyArg_ParseTuple(dtype, "iii", &code, &width, &lanes)) return NULL;
    const long long bits = (long long)width * lanes;
    const Py_ssize_t ndim = PyTuple_Size(shape);
    if (ndim > MAX_DIMENSIONS)
        return PyErr_Format(PyExc_ValueError, "an array has at most %d dimensions, not %zd",
                            MAX_DIMENSIONS, ndim);
    if (!read_sizes(shape, ndim, sizes)) return NULL;

    __int128 count = 1, down = 0, up = 0;
    int empty = 0, negative = 0, contiguous = 1, backwards = 0;
    for (Py_ssize_t d = ndim - 1; d >= 0; d--) {
        dense[d] = steps[d] = (int64_t)count;
        empty |= !sizes[d];
        negative |= sizes[d] < 0;
        if (sizes[d] > 1 && count < LIMIT) count *= sizes[d];
    }
    if (bits <= 0 || negative)
        return PyErr_Format(PyExc_ValueError, "there is no array of shape %R and %lld-bit elements",
                            shape, bits);
    if (count >= LIMIT || whole_bytes(count, bits) >= 2 * LIMIT)
        return PyErr_Format(PyExc_ValueError, "the shape %R is too large", shape);
    if (strides != Py_None) {
        if (PyTuple_Size(strides) != ndim)
            return PyErr_Format(PyExc_ValueError, "the shape %R and the strides differ in length",
                                shape);
        if (!read_sizes(strides, ndim, steps)) return NULL;
    }
    for (Py_ssize_t d = 0; d < ndim; d++) {
        backwards |= steps[d] < 0;
        if (empty || sizes[d] == 1) continue; /* a dimension of one takes no step */
        contiguous &= steps[d] == dense[d];
        if (steps[d] < 0) down -= (__int128)(sizes[d] - 1) * steps[d];
        else up += (__int128)(sizes[d] - 1) * steps[d];
    }
    if (down + up >= LIMIT || whole_bytes(down + up + 1, bits) >= 2 * LIMIT)
        return PyErr_Format(PyExc_ValueError, "the strides %R reach too far", strides);
    return Py_BuildValue("OONLLLNN", dtype, shape,
                         strides == Py_None ? sizes_tuple(dense, ndim) : Py_NewRef(strides),
                         (long long)-whole_bytes(down, bits),
                         (long long)(empty ? 0 : whole_bytes(up + 1, bits)),
                         (long long)(empty ? 0 : whole_bytes(count, bits)),
                         PyBool_FromLong(contiguous), PyBool_FromLong(backwards));
}

PyMethodDef layout_functions[] = {{"measure", measure, METH_VARARGS, NULL}, {0}};
