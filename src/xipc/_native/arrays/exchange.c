/* See exchange.h. */
#include "arrays/exchange.h"
#include "arrays/layout.h"

#define EXCHANGE_NAME "dlpack_exchange_api"

typedef struct {
    PyObject_HEAD
    const DLPackExchangeAPI *api;
    PyObject *plain;       /* the tensor classes that add no behaviour to their bytes */
    PyObject *has_dtype;   /* a callable */
    PyObject *known_dtype; /* the last dtype that `has_dtype` accepted */
    PyObject *streams;     /* a cache of StreamRefs by (context, handle), which Python fills */
    PyObject *current_stream, *in_inference_mode;            /* callables */
    PyObject *is_neg, *is_conj, *untyped_storage, *data_ptr; /* the names of methods */
    PyObject *dtype;                                         /* and of an attribute */
    PyObject *byte_dtypes[2]; /* torch.int8 and torch.uint8 once they are met, by DLPack's code */
} Exchange;

PyObject *exchange_make(PyObject *object, PyObject *owner, uint64_t ptr, Place place,
                        PyObject *layout) {
    Exchange *self = (Exchange *)object;
    PyObject *backwards = PyTuple_GetItem(layout, BACKWARDS);
    if (backwards != Py_False) return backwards ? Py_NewRef(Py_None) : NULL;
    PyObject *dtype = PyTuple_GetItem(layout, DTYPE);
    if (!self->known_dtype || PyObject_RichCompareBool(dtype, self->known_dtype, Py_EQ) < 1) {
        PyObject *has = PyObject_CallFunctionObjArgs(self->has_dtype, dtype, NULL);
        Py_XDECREF(has);
        if (has != Py_True) return has ? Py_NewRef(Py_None) : NULL;
        REPLACE(self->known_dtype, Py_NewRef(dtype));
    }
    DLManagedTensorVersioned *managed = managed_tensor(owner, ptr, place, layout);
    void *tensor = NULL;
    /* The callee owns `managed` from here on, even if it fails. */
    return !managed || self->api->managed_tensor_to_py_object_no_sync(managed, &tensor) ? NULL
                                                                                        : tensor;
}

int exchange_stream(PyObject *self, Place place, uint64_t *stream) {
    void *handle = NULL;
    if (((Exchange *)self)->api->current_work_stream((DLDeviceType)place.type, place.id, &handle))
        return -1;
    *stream = (uintptr_t)handle;
    return 0;
}

Stream *exchange_current(PyObject *object, PyObject *context, Place place) {
    Exchange *self = (Exchange *)object;
    PyObject *stream = NULL;
    uint64_t handle;
    /* While `streams` is empty PyTorch may not have started on the GPU, so only Python asks it. */
    if (place.type != kDLCPU && PyDict_Size(self->streams)) {
        PyObject *key = exchange_stream(object, place, &handle) < 0
                            ? NULL
                            : Py_BuildValue("OK", context, handle);
        if (!key) return NULL;
        stream = Py_XNewRef(PyDict_GetItem(self->streams, key));
        Py_DECREF(key);
        const int same = stream && expect_type(stream, stream_type)
                             ? stream_is_named((Stream *)stream, handle)
                             : 0;
        if (same <= 0) Py_CLEAR(stream);
        if (PyErr_Occurred()) return NULL;
    }
    if (!stream) stream = PyObject_CallFunctionObjArgs(self->current_stream, context, NULL);
    if (stream && !expect_type(stream, stream_type)) Py_CLEAR(stream);
    return (Stream *)stream;
}

int exchange_in_inference_mode(PyObject *self) {
    PyObject *answer = PyObject_CallNoArgs(((Exchange *)self)->in_inference_mode);
    return discard(answer) < 0 ? -1 : answer == Py_True;
}

/* (owner, ptr, device, layout) */
static PyObject *py_make(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t ptr;
    Place place;
    if (!expect_arguments(count, 4) || !as_u64(args[1], &ptr) || !as_place(args[2], &place))
        return NULL;
    return exchange_make(self, args[0], ptr, place, args[3]);
}

static PyObject *py_stream(PyObject *self, PyObject *device) {
    uint64_t stream;
    Place place;
    if (!as_place(device, &place) || exchange_stream(self, place, &stream) < 0) return NULL;
    return PyLong_FromUnsignedLongLong(stream);
}

static PyObject *py_read(PyObject *self, PyObject *tensor) {
    DLTensor t = {0};
    return ((Exchange *)self)->api->dltensor_from_py_object_no_sync(tensor, &t)
               ? NULL
               : describe_tensor(&t, 0);
}

static int ask(PyObject *object, PyObject *method) {
    PyObject *answer = PyObject_CallMethodObjArgs(object, method, NULL);
    int truth = answer ? PyObject_IsTrue(answer) : -1;
    Py_XDECREF(answer);
    return truth;
}

static int claims_bytes(DLDataType type) { return type.bits == 8 && type.code <= kDLUInt; }

/* PyTorch describes its int1 to int7 as int8, and their unsigned kinds as uint8. */
static int has_bytes(Exchange *self, PyObject *tensor, DLDataType type) {
    PyObject *dtype = PyObject_GetAttr(tensor, self->dtype),
             **known = &self->byte_dtypes[type.code];
    if (dtype && dtype != *known) {
        PyObject *name = PyObject_Str(dtype);
        const char *text = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
        if (text && strstr(text, "int8")) REPLACE(*known, Py_NewRef(dtype));
        Py_XDECREF(name);
    }
    const int same = dtype && dtype == *known;
    Py_XDECREF(dtype);
    return same;
}

static int describes(Exchange *self, PyObject *tensor, DLTensor *t) {
    return !self->api->dltensor_from_py_object_no_sync(tensor, t);
}

/* Whether `t` tells the truth about the tensor's elements. */
static int describes_truly(Exchange *self, PyObject *tensor, DLTensor *t) {
    if (!describes(self, tensor, t)) return 0;
    /* `t` points into the tensor, so it is filled after the last call that could switch threads. */
    if (claims_bytes(t->dtype))
        return has_bytes(self, tensor, t->dtype) && describes(self, tensor, t);
    return t->dtype.code != kDLComplex ||
           (!ask(tensor, self->is_conj) && describes(self, tensor, t));
}

static int is_plain(Exchange *self, PyObject *tensor) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(self->plain); i < count; i++)
        if (PyTuple_GetItem(self->plain, i) == OBJECT(Py_TYPE(tensor))) return 1;
    return 0;
}

/* The storage of a plain tensor that has memory, which is then described in `t`; else NULL. */
static PyObject *view_plain(Exchange *self, PyObject *tensor, DLTensor *t) {
    if (!is_plain(self, tensor) || ask(tensor, self->is_neg)) return NULL;
    PyObject *storage = PyObject_CallMethodObjArgs(tensor, self->untyped_storage, NULL);
    if (storage && ask(storage, self->data_ptr) > 0 && describes_truly(self, tensor, t))
        return storage;
    Py_XDECREF(storage);
    return NULL;
}

PyObject *exchange_read(PyObject *self, PyObject *tensor, Place place, uint64_t *ptr,
                        PyObject **layout) {
    DLTensor t = {0};
    PyObject *storage = view_plain((Exchange *)self, tensor, &t);
    *ptr = tensor_address(&t);
    if (storage && ((int)t.device.device_type != place.type || t.device.device_id != place.id ||
                    !(*layout = tensor_layout(&t))))
        Py_CLEAR(storage);
    return storage;
}

PyObject *exchange_read_all(PyObject *self, PyObject *tensors, Place place) {
    const Py_ssize_t count = PyList_Size(tensors);
    if (count <= 0) return count ? NULL : Py_NewRef(Py_None);
    PyObject *ptrs = PyList_New(count), *layouts = PyList_New(count), *storages = PyList_New(count);
    Py_ssize_t i = 0;
    for (; ptrs && layouts && storages && i < count; i++) {
        uint64_t address;
        PyObject *ptr, *layout;
        PyObject *storage =
            exchange_read(self, PyList_GetItem(tensors, i), place, &address, &layout);
        if (!storage) break;
        PyList_SetItem(storages, i, storage);
        PyList_SetItem(layouts, i, layout);
        if (!(ptr = PyLong_FromUnsignedLongLong(address)) || PyList_SetItem(ptrs, i, ptr) < 0)
            break;
    }
    PyObject *result =
        i < count ? none_unless_interrupted() : PyTuple_Pack(3, ptrs, layouts, storages);
    RELEASE(ptrs, layouts, storages);
    return result;
}

/* See memory/torch_fields.py. All are 0 if they were not found. */
typedef struct {
    unsigned long long cdata, storage, keys, negated;
} TensorFields;

static const char *pointer_at(const void *object, size_t offset) {
    return *(const char *const *)((const char *)object + offset);
}

static int is_negated(Exchange *self, PyObject *tensor, const TensorFields *fields) {
    if (!fields->negated) return ask(tensor, self->is_neg);
    return !!(*(const uint64_t *)(pointer_at(tensor, fields->cdata) + fields->keys) &
              fields->negated);
}

#define AHEAD 6

/* A tensor is three objects, each found through the last, and a model's are seldom in the cache.
 * This fetches them for the tensors after the `i`th. It returns whether those are still plain. */
static int look_ahead(Exchange *self, PyObject *tensors, Py_ssize_t count, Py_ssize_t i,
                      const TensorFields *fields) {
    if (i + 3 * AHEAD < count) __builtin_prefetch(PyTuple_GetItem(tensors, i + 3 * AHEAD));
    if (i + 2 * AHEAD < count) {
        PyObject *tensor = PyTuple_GetItem(tensors, i + 2 * AHEAD);
        if (!is_plain(self, tensor)) return 0;
        for (size_t at = 0; fields->cdata && at < fields->keys + 64; at += 64)
            __builtin_prefetch(pointer_at(tensor, fields->cdata) + at);
    }
    if (fields->cdata && 0 <= i + AHEAD && i + AHEAD < count) {
        const char *inner = pointer_at(PyTuple_GetItem(tensors, i + AHEAD), fields->cdata);
        __builtin_prefetch(pointer_at(inner, fields->storage));
        __builtin_prefetch(pointer_at(inner, fields->storage) + 64);
    }
    return 1;
}

/* (tensors, fields): the addresses and layouts of a tuple of plain tensors, as bytes that are only
 * good for comparing; or None. */
static PyObject *py_scan(PyObject *object, PyObject *const *args, Py_ssize_t given) {
    Exchange *self = (Exchange *)object;
    TensorFields fields = {0};
    if (!expect_arguments(given, 2) || !expect_type(args[0], &PyTuple_Type) ||
        (args[1] != Py_None && !PyArg_ParseTuple(args[1], "KKKK", &fields.cdata, &fields.storage,
                                                 &fields.keys, &fields.negated)))
        return NULL;
    PyObject *tensors = args[0];
    const Py_ssize_t count = PyTuple_Size(tensors);
    size_t used = 0, room = 0;
    int64_t *words = NULL, *more;
    Py_ssize_t i = -2 * AHEAD;
    for (; i < count && look_ahead(self, tensors, count, i, &fields); i++) {
        if (i < 0) continue;
        PyObject *tensor = PyTuple_GetItem(tensors, i);
        DLTensor t = {0};
        if (!describes(self, tensor, &t)) break;
        if (used + 3 + 2 * (size_t)t.ndim > room) {
            room = 2 * room + 3 + 2 * (size_t)t.ndim + 7 * (size_t)(count - i);
            if (!(more = realloc(words, room * sizeof *words))) break;
            words = more;
        }
        t.data = (void *)(uintptr_t)tensor_address(&t);
        _Static_assert(offsetof(DLTensor, shape) == 3 * sizeof *words, "a header is three words");
        memcpy(words + used, &t, 3 * sizeof *words);
        used += 3;
        for (int d = 0; d < t.ndim; d++) {
            words[used++] = t.shape[d];
            words[used++] = t.strides ? t.strides[d] : INT64_MIN;
        }
        if (is_negated(self, tensor, &fields)) break;
        if (claims_bytes(t.dtype) && !has_bytes(self, tensor, t.dtype)) break;
    }
    PyObject *result = i < count ? none_unless_interrupted()
                                 : PyBytes_FromStringAndSize((char *)words, (Py_ssize_t)(8 * used));
    free(words);
    return result;
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *capsule, *plain, *has_dtype, *streams, *current_stream, *in_inference_mode;
    if (!PyArg_ParseTuple(args, "OO!OO!OO", &capsule, &PyTuple_Type, &plain, &has_dtype,
                          &PyDict_Type, &streams, &current_stream, &in_inference_mode))
        return NULL;
    const DLPackExchangeAPIHeader *header = PyCapsule_IsValid(capsule, EXCHANGE_NAME)
                                                ? PyCapsule_GetPointer(capsule, EXCHANGE_NAME)
                                                : NULL;
    while (header && header->version.major != 1) header = header->prev_api;
    const DLPackExchangeAPI *api = (const DLPackExchangeAPI *)header;
    if (!api || !api->dltensor_from_py_object_no_sync)
        return PyErr_Format(PyExc_TypeError, "not a usable DLPack exchange API");
    Exchange *self = (Exchange *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->api = api;
    self->plain = Py_NewRef(plain);
    self->has_dtype = Py_NewRef(has_dtype);
    self->streams = Py_NewRef(streams);
    self->current_stream = Py_NewRef(current_stream);
    self->in_inference_mode = Py_NewRef(in_inference_mode);
    if ((self->is_neg = PyUnicode_InternFromString("is_neg")) &&
        (self->is_conj = PyUnicode_InternFromString("is_conj")) &&
        (self->untyped_storage = PyUnicode_InternFromString("untyped_storage")) &&
        (self->dtype = PyUnicode_InternFromString("dtype")) &&
        (self->data_ptr = PyUnicode_InternFromString("data_ptr")))
        return OBJECT(self);
    Py_DECREF(OBJECT(self));
    return NULL;
}

static void exchange_dealloc(Exchange *self) {
    RELEASE(self->plain, self->has_dtype, self->known_dtype, self->streams, self->current_stream,
            self->in_inference_mode, self->is_neg, self->is_conj, self->untyped_storage,
            self->data_ptr, self->dtype, self->byte_dtypes[0], self->byte_dtypes[1]);
    free_instance(OBJECT(self));
}

static PyMethodDef exchange_methods[] = {
    {"make", FAST(py_make), NULL},
    {"stream", py_stream, METH_O, NULL},
    {"read", py_read, METH_O, NULL},
    {"scan", FAST(py_scan), NULL},
    {0},
};

DEFINE_TYPE(exchange, Exchange, .name = IN_EXT("Exchange"), .new = exchange_new,
            .dealloc = exchange_dealloc, .methods = exchange_methods);
