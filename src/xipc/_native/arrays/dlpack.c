/* See dlpack.h. */
#include "arrays/dlpack.h"
#include "arrays/layout.h"

#define LEGACY_NAME "dltensor"
#define VERSIONED_NAME "dltensor_versioned"
#define VERSION ((DLPackVersion){1, 1})

typedef struct {
    union {
        DLManagedTensor legacy;
        DLManagedTensorVersioned versioned;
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

static void delete_legacy(DLManagedTensor *self) { delete_managed((Managed *)self); }
static void delete_versioned(DLManagedTensorVersioned *self) { delete_managed((Managed *)self); }

/* A consumer renames the capsule, and from then on calls the deleter itself. */
static void destroy_capsule(PyObject *capsule) {
    const char *name = PyCapsule_GetName(capsule);
    if (name && (!strcmp(name, LEGACY_NAME) || !strcmp(name, VERSIONED_NAME)))
        delete_managed(PyCapsule_GetPointer(capsule, name));
}

int as_place(PyObject *tuple, void *out) {
    int64_t pair[2];
    if (!read_sizes(tuple, 2, pair)) return 0;
    *(Place *)out = (Place){(int)pair[0], (int)pair[1]};
    return 1;
}

static Managed *make_managed(PyObject *owner, uint64_t ptr, Place place, PyObject *layout,
                             int versioned, uint64_t flags) {
    int64_t dtype[3];
    PyObject *strides = PyTuple_GetItem(layout, STRIDES);
    if (!strides || !read_sizes(PyTuple_GetItem(layout, DTYPE), 3, dtype)) return NULL;
    const Py_ssize_t ndim = PyTuple_Size(strides);
    Managed *managed =
        ndim < 0 ? NULL : malloc(sizeof(Managed) + 2 * (size_t)ndim * sizeof(int64_t));
    if (!managed) return ndim < 0 ? NULL : (Managed *)PyErr_NoMemory();
    if (!read_sizes(PyTuple_GetItem(layout, SHAPE), ndim, managed->sizes) ||
        !read_sizes(strides, ndim, managed->sizes + ndim)) {
        free(managed);
        return NULL;
    }
    int empty = 0;
    for (Py_ssize_t d = 0; d < ndim; d++) empty |= !managed->sizes[d];
    DLTensor tensor = {
        .data = empty ? NULL : (void *)(uintptr_t)ptr, /* as the standard says */
        .device = {(DLDeviceType)place.type, place.id},
        .ndim = (int32_t)ndim,
        .dtype = {(uint8_t)dtype[0], (uint8_t)dtype[1], (uint16_t)dtype[2]},
        .shape = managed->sizes,
        .strides = managed->sizes + ndim,
    };
    managed->owner = Py_NewRef(owner);
    if (versioned)
        managed->versioned =
            (DLManagedTensorVersioned){VERSION, managed, delete_versioned, flags, tensor};
    else managed->legacy = (DLManagedTensor){tensor, managed, delete_legacy};
    return managed;
}

DLManagedTensorVersioned *managed_tensor(PyObject *owner, uint64_t ptr, Place place,
                                         PyObject *layout) {
    return (DLManagedTensorVersioned *)make_managed(owner, ptr, place, layout, 1, 0);
}

PyObject *capsule_of(int versioned, PyObject *owner, uint64_t ptr, Place place, PyObject *layout,
                     uint64_t flags) {
    Managed *managed = make_managed(owner, ptr, place, layout, versioned, flags);
    if (!managed) return NULL;
    PyObject *capsule =
        PyCapsule_New(managed, versioned ? VERSIONED_NAME : LEGACY_NAME, destroy_capsule);
    if (!capsule) delete_managed(managed);
    return capsule;
}

static PyObject *make_capsule(PyObject *module, PyObject *args) {
    PyObject *owner, *layout;
    uint64_t ptr, flags;
    Place place;
    int versioned;
    if (!PyArg_ParseTuple(args, "pOO&(ii)OK", &versioned, &owner, as_u64, &ptr, &place.type,
                          &place.id, &layout, &flags))
        return NULL;
    return capsule_of(versioned, owner, ptr, place, layout, flags);
}

/* CuPy divides a negative stride in bytes as an unsigned number. Multiplying it back wraps. */
static PyObject *strides_of(const DLTensor *t) {
    const int64_t itemsize = t->dtype.bits * t->dtype.lanes / 8;
    PyObject *strides = sizes_tuple(t->strides, t->ndim);
    for (int d = 0; strides && itemsize > 1 && d < t->ndim; d++) {
        const uint64_t stride = (uint64_t)t->strides[d];
        const int64_t bytes = (int64_t)(stride * (uint64_t)itemsize);
        if (t->strides[d] < 0 || bytes >= 0 || stride > UINT64_MAX / (uint64_t)itemsize) continue;
        PyObject *mended = PyLong_FromLongLong(bytes / itemsize);
        if (!mended || PyTuple_SetItem(strides, d, mended) < 0) Py_CLEAR(strides);
    }
    return strides;
}

static PyObject *look_up_layout(const DLTensor *t) {
    PyObject *dtype = sizes_tuple((int64_t[]){t->dtype.code, t->dtype.bits, t->dtype.lanes}, 3);
    PyObject *shape = sizes_tuple(t->shape, t->ndim);
    PyObject *strides = t->strides ? strides_of(t) : Py_NewRef(Py_None);
    PyObject *layout =
        dtype && shape && strides
            ? PyObject_CallFunctionObjArgs(linked.layout_of, dtype, shape, strides, NULL)
            : NULL;
    RELEASE(dtype, shape, strides);
    return layout;
}

#define REMEMBERED_DIMENSIONS 4

/* A model's tensors come in runs of one shape, and looking a layout up takes three new tuples. */
PyObject *tensor_layout(const DLTensor *t) {
    static struct {
        PyObject *layout;
        int64_t key[2 + 2 * REMEMBERED_DIMENSIONS];
    } last;
    if (!t->strides || t->ndim < 0 || t->ndim > REMEMBERED_DIMENSIONS) return look_up_layout(t);
    int64_t key[2 + 2 * REMEMBERED_DIMENSIONS] = {t->ndim};
    memcpy(&key[1], &t->dtype, sizeof t->dtype);
    for (int d = 0; d < t->ndim; d++) {
        key[2 + 2 * d] = t->shape[d];
        key[3 + 2 * d] = t->strides[d];
    }
    if (last.layout && !memcmp(key, last.key, sizeof key)) return Py_NewRef(last.layout);
    PyObject *layout = look_up_layout(t);
    if (!layout) return NULL;
    memcpy(last.key, key, sizeof key);
    REPLACE(last.layout, Py_NewRef(layout));
    return layout;
}

PyObject *describe_tensor(const DLTensor *t, uint64_t flags) {
    return Py_BuildValue("K(ii)NK", tensor_address(t), t->device.device_type, t->device.device_id,
                         tensor_layout(t), flags);
}

static PyObject *read_capsule(PyObject *module, PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, LEGACY_NAME))
        return describe_tensor(
            &((DLManagedTensor *)PyCapsule_GetPointer(capsule, LEGACY_NAME))->dl_tensor, 0);
    if (!PyCapsule_IsValid(capsule, VERSIONED_NAME))
        return PyErr_Format(PyExc_TypeError, "__dlpack__ returned %R, not a DLPack capsule",
                            capsule);
    DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, VERSIONED_NAME);
    if (managed->version.major != 1)
        return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported",
                            managed->version.major);
    return describe_tensor(&managed->dl_tensor, managed->flags);
}

PyMethodDef dlpack_functions[] = {
    {"make_capsule", make_capsule, METH_VARARGS, NULL},
    {"read_capsule", read_capsule, METH_O, NULL},
    {0},
};
