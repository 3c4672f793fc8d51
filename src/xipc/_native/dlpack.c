/* Making and reading DLPack tensors, as capsules and through the C exchange API. */
#include "native.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

/* The DLPack 1.x ABI. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct Legacy {
    Tensor tensor;
    void *context;
    void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct Versioned *);
    uint64_t flags;
    Tensor tensor;
} Versioned;

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *managed_from_object;
    int (*managed_to_object)(Versioned *, void **);
    int (*view_object)(void *, Tensor *);
    int (*current_stream)(int, int32_t, void **);
} Exchange;

#define LEGACY_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"
#define FLAG_READ_ONLY 1

typedef struct {
    union {
        Legacy legacy;
        Versioned versioned;
    };
    PyObject *owner;
    int64_t sizes[]; /* the shape, then the strides */
} Managed;

/* Consumers call this from any thread, and some only after the interpreter has gone. */
static void delete_managed(Managed *managed) {
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(managed->owner);
        PyGILState_Release(state);
    }
    free(managed);
}

static void delete_legacy(Legacy *self) { delete_managed((Managed *)self); }
static void delete_versioned(Versioned *self) { delete_managed((Managed *)self); }

/* A consumer renames the capsule, and from then on calls the deleter itself. */
static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (name && (!strcmp(name, LEGACY_NAME) || !strcmp(name, VERSIONED_NAME)))
        delete_managed(PyCapsule_GetPointer(capsule, name));
}

/* args: (anything, owner, ptr, (device type, id), (code, bits, lanes), shape, strides, readonly) */
static Managed *make_managed(PyObject *args, int versioned) {
    PyObject *first, *owner, *shape, *strides;
    Tensor tensor = {0};
    int readonly;
    if (!PyArg_ParseTuple(args, "OOO&(ii)(bbH)O!O!p", &first, &owner, as_address, &tensor.data,
                          &tensor.device_type, &tensor.device_id, &tensor.code, &tensor.bits,
                          &tensor.lanes, &PyTuple_Type, &shape, &PyTuple_Type, &strides, &readonly))
        return NULL;
    Py_ssize_t ndim = PyTuple_Size(shape);
    if (ndim != PyTuple_Size(strides)) {
        PyErr_SetString(PyExc_ValueError, "the shape and the strides differ in length");
        return NULL;
    }
    Managed *managed = malloc(sizeof(Managed) + 2 * (size_t)ndim * sizeof(int64_t));
    if (!managed) return (Managed *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < 2 * ndim; i++) {
        PyObject *size = i < ndim ? PyTuple_GetItem(shape, i) : PyTuple_GetItem(strides, i - ndim);
        managed->sizes[i] = PyLong_AsLongLong(size);
        if (managed->sizes[i] == -1 && PyErr_Occurred()) {
            free(managed);
            return NULL;
        }
    }
    tensor.ndim = (int32_t)ndim;
    tensor.shape = managed->sizes;
    tensor.strides = managed->sizes + ndim;
    managed->owner = Py_NewRef(owner);
    if (versioned)
        managed->versioned =
            (Versioned){1, 1, managed, delete_versioned, readonly ? FLAG_READ_ONLY : 0, tensor};
    else
        managed->legacy = (Legacy){tensor, managed, delete_legacy};
    return managed;
}

static PyObject *make_capsule(PyObject *module, PyObject *args) {
    PyObject *first = PyTuple_GetItem(args, 0);
    if (!first) return NULL;
    int versioned = first == Py_True;
    Managed *managed = make_managed(args, versioned);
    if (!managed) return NULL;
    PyObject *capsule =
        PyCapsule_New(managed, versioned ? VERSIONED_NAME : LEGACY_NAME, destroy_capsule);
    if (!capsule) delete_managed(managed);
    return capsule;
}

static PyObject *sizes_tuple(const int64_t *sizes, int32_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int32_t i = 0; tuple && i < count; i++) {
        PyObject *size = PyLong_FromLongLong(sizes[i]);
        if (!size || PyTuple_SetItem(tuple, i, size) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *describe(const Tensor *t, uint64_t flags) {
    return Py_BuildValue("K(ii)((BBH)NN)K", (unsigned long long)((uintptr_t)t->data + t->byte_offset),
                         t->device_type, t->device_id, t->code, t->bits, t->lanes,
                         sizes_tuple(t->shape, t->ndim),
                         t->strides ? sizes_tuple(t->strides, t->ndim) : Py_NewRef(Py_None),
                         (unsigned long long)flags);
}

static PyObject *read_capsule(PyObject *module, PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, LEGACY_NAME))
        return describe(&((Legacy *)PyCapsule_GetPointer(capsule, LEGACY_NAME))->tensor, 0);
    if (!PyCapsule_IsValid(capsule, VERSIONED_NAME))
        return PyErr_Format(PyExc_TypeError, "__dlpack__ returned %R, not a DLPack capsule", capsule);
    Versioned *managed = PyCapsule_GetPointer(capsule, VERSIONED_NAME);
    if (managed->major != 1)
        return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported", managed->major);
    return describe(&managed->tensor, managed->flags);
}

static Exchange *usable_exchange(PyObject *capsule) {
    if (!capsule || !PyCapsule_IsValid(capsule, "dlpack_exchange_api")) return NULL;
    Exchange *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    while (api && api->major != 1) api = api->older;
    return api && api->view_object ? api : NULL;
}

static Exchange *exchange_of(PyObject *args) {
    Exchange *api = usable_exchange(PyTuple_GetItem(args, 0));
    if (!api) PyErr_SetString(PyExc_TypeError, "not a usable DLPack exchange API");
    return api;
}

static PyObject *exchange_usable(PyObject *module, PyObject *capsule) {
    return PyBool_FromLong(usable_exchange(capsule) != NULL);
}

static PyObject *exchange_read(PyObject *module, PyObject *args) {
    Exchange *api = exchange_of(args);
    PyObject *object = api ? PyTuple_GetItem(args, 1) : NULL;
    Tensor tensor = {0};
    if (!object || api->view_object(object, &tensor)) return NULL;
    return describe(&tensor, 0);
}

/* The addresses and layouts of a tuple of arrays, as bytes that are only good for comparing. */
static PyObject *exchange_scan(PyObject *module, PyObject *args) {
    PyObject *capsule, *arrays, *result = NULL;
    if (!PyArg_ParseTuple(args, "OO!", &capsule, &PyTuple_Type, &arrays)) return NULL;
    Exchange *api = exchange_of(args);
    if (!api) return NULL;
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++) {
        Tensor t = {0};
        if (api->view_object(PyTuple_GetItem(arrays, i), &t)) break;
        t.data = (void *)((uintptr_t)t.data + t.byte_offset);
        fwrite_unlocked(&t, offsetof(Tensor, shape), 1, out);
        if (!t.ndim) continue;
        fwrite_unlocked(t.shape, sizeof(int64_t), (size_t)t.ndim, out);
        fputc_unlocked(t.strides != NULL, out);
        if (t.strides) fwrite_unlocked(t.strides, sizeof(int64_t), (size_t)t.ndim, out);
    }
    int failed = ferror(out);
    if (fclose(out) || failed) PyErr_NoMemory();
    if (!PyErr_Occurred()) result = PyBytes_FromStringAndSize(text, (Py_ssize_t)size);
    free(text);
    return result;
}

static PyObject *exchange_make(PyObject *module, PyObject *args) {
    Exchange *api = exchange_of(args);
    Managed *managed = api ? make_managed(args, 1) : NULL;
    void *object = NULL;
    /* The callee owns the tensor from here on, even if it fails. */
    if (!managed || api->managed_to_object(&managed->versioned, &object)) return NULL;
    return object;
}

static PyObject *exchange_stream(PyObject *module, PyObject *args) {
    PyObject *capsule;
    int type, id;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "O(ii)", &capsule, &type, &id)) return NULL;
    Exchange *api = exchange_of(args);
    if (!api || api->current_stream(type, id, &stream)) return NULL;
    return PyLong_FromVoidPtr(stream);
}

PyMethodDef dlpack_functions[] = {
    {"make_capsule", make_capsule, METH_VARARGS, NULL},
    {"read_capsule", read_capsule, METH_O, NULL},
    {"exchange_usable", exchange_usable, METH_O, NULL},
    {"exchange_read", exchange_read, METH_VARARGS, NULL},
    {"exchange_scan", exchange_scan, METH_VARARGS, NULL},
    {"exchange_make", exchange_make, METH_VARARGS, NULL},
    {"exchange_stream", exchange_stream, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
