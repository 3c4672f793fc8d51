/* See cpu_copy.h. */
#include "arrays/cpu_copy.h"
#include "arrays/layout.h"

#define CAST_FUNCTION static inline
#include "../../backend/casts.cuh"

#define AT_ONCE 512

typedef struct {
    long long size, dst_step, src_step, index;
} Dimension;

static inline void load(unsigned *values, const char *src, long long step, int count, size_t size) {
    for (int i = 0; i < count; i++) {
        values[i] = 0;
        memcpy(&values[i], src + i * step, size);
    }
}

static inline void store(char *dst, long long step, const unsigned *values, int count,
                         size_t size) {
    for (int i = 0; i < count; i++) memcpy(dst + i * step, &values[i], size);
}

/* The sizes and the usual steps are constants here, so that the compiler makes vector loops. */
static void cast_row(char *dst, long long dst_step, const char *src, long long src_step,
                     long long count, unsigned chain) {
    unsigned values[AT_ONCE];
    for (int some; count; count -= some, dst += some * dst_step, src += some * src_step) {
        some = count < AT_ONCE ? (int)count : AT_ONCE;
        if (source_size(chain) == 4 && src_step == 4) memcpy(values, src, 4 * (size_t)some);
        else if (source_size(chain) == 4) load(values, src, src_step, some, 4);
        else if (src_step == 2) load(values, src, 2, some, 2);
        else load(values, src, src_step, some, 2);
        recast(values, some, chain);
        if (result_size(chain) == 4 && dst_step == 4) memcpy(dst, values, 4 * (size_t)some);
        else if (result_size(chain) == 4) store(dst, dst_step, values, some, 4);
        else if (dst_step == 2) store(dst, 2, values, some, 2);
        else store(dst, dst_step, values, some, 2);
    }
}

void cast_on_the_cpu(const Copy *copy, unsigned chain) {
    cast_row((char *)(uintptr_t)copy->dst, result_size(chain), (const char *)(uintptr_t)copy->src,
             source_size(chain), (long long)(copy->nbytes / result_size(chain)), chain);
}

static void copy_row(char *dst, const char *src, const Dimension *row, long long count,
                     long long itemsize, unsigned chain) {
    if (chain) cast_row(dst, row->dst_step, src, row->src_step, count, chain);
    else if (row->dst_step == itemsize && row->src_step == itemsize)
        memcpy(dst, src, (size_t)(count * itemsize));
    else
        for (long long i = 0; i < count; i++)
            memcpy(dst + i * row->dst_step, src + i * row->src_step, (size_t)itemsize);
}

/* (dst, src, nbytes, walk) */
static PyObject *copy_on_cpu(PyObject *module, PyObject *args) {
    uint64_t dst, src; /* they wrap, as an array's first element may lie outside the memory */
    long long nbytes, itemsize, first;
    unsigned chain;
    PyObject *shape, *dst_strides, *src_strides;
    Dimension dimensions[MAX_DIMENSIONS];
    if (!PyArg_ParseTuple(args, "KKL(LILO!O!O!)", &dst, &src, &nbytes, &itemsize, &chain, &first,
                          &PyTuple_Type, &shape, &PyTuple_Type, &dst_strides, &PyTuple_Type,
                          &src_strides))
        return NULL;
    const Py_ssize_t ndim = PyTuple_Size(shape);
    if (!ndim || ndim > MAX_DIMENSIONS || ndim != PyTuple_Size(dst_strides) ||
        ndim != PyTuple_Size(src_strides) || itemsize <= 0)
        return PyErr_Format(PyExc_ValueError, "not a walk");
    Dimension *const row = dimensions + ndim - 1;
    for (Py_ssize_t d = ndim - 1; d >= 0; d--) {
        Dimension *each = &dimensions[d];
        each->size = PyLong_AsLongLong(PyTuple_GetItem(shape, d));
        each->dst_step = PyLong_AsLongLong(PyTuple_GetItem(dst_strides, d));
        each->src_step = PyLong_AsLongLong(PyTuple_GetItem(src_strides, d));
        if (PyErr_Occurred()) return NULL;
        if (each->size <= 0) Py_RETURN_NONE;
        each->index = first % each->size;
        first /= each->size;
        dst += (uint64_t)(each->index * each->dst_step);
        src += (uint64_t)(each->index * each->src_step);
    }
    Py_BEGIN_ALLOW_THREADS
    for (long long left = nbytes / itemsize, count; left; left -= count) {
        count = row->size - row->index < left ? row->size - row->index : left;
        copy_row((char *)(uintptr_t)dst, (const char *)(uintptr_t)src, row, count, itemsize, chain);
        for (long long d = ndim - 1, steps = count; d >= 0; d--, steps = 1) {
            Dimension *each = &dimensions[d];
            const int wraps = each->index + steps == each->size;
            if (wraps) steps = -each->index;
            each->index += steps;
            dst += (uint64_t)(steps * each->dst_step);
            src += (uint64_t)(steps * each->src_step);
            if (!wraps) break;
        }
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyMethodDef cpu_copy_functions[] = {{"copy_on_cpu", copy_on_cpu, METH_VARARGS, NULL}, {0}};
