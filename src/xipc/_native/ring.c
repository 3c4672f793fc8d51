/* What both ends of a channel do: finding a call's stream, and reading and making what a slot
 * holds. */
#include "ring.h"

int ring_init(Ring *ring, PyObject *fields) {
    PyObject *filled, *storage, *kept;
    int on_host;
    if (ring->filled) return PyErr_SetString(PyExc_TypeError, "it is set up already"), -1;
    if (!PyArg_ParseTuple(fields, "O!OOO&O&O&O&O&(ii)iip", timeline_type, &filled, &storage, &kept,
                          as_address, &ring->control, as_u64, &ring->ptr, as_u64, &ring->tensor_ptr,
                          as_u64, &ring->slot_bytes, as_u64, &ring->stride, &ring->place.type,
                          &ring->place.id, &ring->slots, &ring->max_held, &on_host))
        return -1;
    ring->filled = (Timeline *)Py_NewRef(filled);
    ring->storage = Py_NewRef(storage), ring->kept = Py_NewRef(kept);
    ring->on_host = (char)on_host, ring->born = forks;
    return 0;
}

void ring_clear(Ring *ring) {
    RELEASE(ring->ahead.tensors, ring->ahead.layouts, ring->filled, ring->storage, ring->kept,
            ring->framework, ring->resolved, ring->latest, ring->tracked);
}

int ring_check_fork(const Ring *ring) {
    return ring->born == forks ? 0 : raise_made(PyObject_CallNoArgs(linked.inherited));
}

int ring_check_slot(const Ring *ring, int slot) {
    if (slot >= 0 && slot < ring->slots) return 0;
    return PyErr_Format(PyExc_IndexError, "there is no slot %d", slot), -1;
}

char *ring_header(const Ring *ring, int slot) {
    return (char *)ring->control + (size_t)HEADER_BYTES * (1 + (size_t)slot);
}

/* `resolve` answers (maker, exchange, stream, reusable). A reusable answer holds for the same
 * framework and no named stream, for as long as that framework's current stream stays the same. */
int ring_route(Ring *ring, PyObject *framework, PyObject *stream, Route *route) {
    PyObject *held = NULL;
    if (stream == Py_None && framework == ring->framework) {
        PyObject *exchange = PyTuple_GetItem(ring->resolved, 1);
        uint64_t known = ((Stream *)PyTuple_GetItem(ring->resolved, 2))->given, current = known;
        held = Py_NewRef(ring->resolved);
        if (exchange != Py_None && !ring->on_host &&
            exchange_stream(exchange, ring->place, &current) < 0)
            return Py_DECREF(held), -1;
        if (current != known) Py_CLEAR(held);
    }
    if (!held) {
        PyObject *ignored;
        int reusable;
        held = ASK(ring, "resolve", "OO", framework, stream);
        if (!held ||
            !PyArg_ParseTuple(held, "OOO!p", &ignored, &ignored, stream_type, &ignored, &reusable))
            return Py_XDECREF(held), -1;
        if (reusable) {
            PyObject *before[] = {ring->framework, ring->resolved};
            ring->framework = Py_NewRef(framework), ring->resolved = Py_NewRef(held);
            Py_XDECREF(before[0]);
            Py_XDECREF(before[1]);
        }
    }
    *route = (Route){held, PyTuple_GetItem(held, 0), PyTuple_GetItem(held, 1),
                     (Stream *)PyTuple_GetItem(held, 2)};
    return 0;
}

int ring_track(Ring *ring, Stream *stream) {
    if (same_stream(ring->tracked, stream) && ring->tracked->owner == stream->owner) return 0;
    if (CALL(ring, "track", "O", stream) < 0) return -1;
    REPLACE(ring->tracked, Py_NewRef(OBJECT(stream)));
    return 0;
}

/* An end has one signal, so its streams must write it in turn. That needs arranging only while
 * the last stream has work of this end's `pending`. */
int ring_switch(Ring *ring, Stream *stream, int pending, const Deadline *deadline) {
    if (same_stream(ring->latest, stream)) return 0;
    if (pending && ring->latest && !ring->latest->is_inline) {
        PyObject *limit = deadline_object(deadline);
        if (!limit || CALL(ring, "follow", "OON", ring->latest, stream, limit) < 0) return -1;
    }
    REPLACE(ring->latest, Py_NewRef(OBJECT(stream)));
    return 0;
}

static PyObject *tensors_of(Ring *ring, int slot, PyObject *exchange, PyObject *layouts,
                            PyObject *offsets) {
    const Py_ssize_t count = PyTuple_Size(layouts);
    PyObject *tensors = count < 0 ? NULL : PyList_New(count);
    for (Py_ssize_t i = 0; tensors && i < count; i++) {
        PyObject *offset = PyTuple_GetItem(offsets, i), *tensor = NULL;
        uint64_t within;
        if (offset && as_u64(offset, &within))
            tensor = exchange_make(exchange, ring->storage,
                                   ring->tensor_ptr + (uint64_t)slot * ring->stride + within,
                                   ring->place, PyTuple_GetItem(layouts, i));
        if (!tensor || tensor == Py_None) return Py_DECREF(tensors), tensor;
        PyList_SetItem(tensors, i, tensor);
    }
    return tensors;
}

int ring_makes_tensors(const Ring *ring, const Route *route) {
    return route->exchange != Py_None && (!ring->on_host || route->stream->is_inline);
}

/* Making a tensor is most of a message's cost, above all when the caches are cold after a sleep. An
 * end that has seen the same layouts twice makes the next slot's tensors while it has time to. */
void ring_make_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts,
                     PyObject *offsets) {
    if (!ring_makes_tensors(ring, route) ||
        (ring->ahead.tensors && ring->ahead.slot == slot && ring->ahead.layouts == layouts))
        return;
    const int inference = exchange_in_inference_mode(route->exchange);
    PyObject *tensors =
        inference < 0 ? NULL : tensors_of(ring, slot, route->exchange, layouts, offsets);
    if (!tensors || tensors == Py_None) return PyErr_Clear(), Py_XDECREF(tensors);
    PyObject *before[] = {ring->ahead.tensors, ring->ahead.layouts};
    ring->ahead.tensors = tensors, ring->ahead.layouts = Py_NewRef(layouts);
    ring->ahead.slot = slot, ring->ahead.inference = inference;
    RELEASE(before[0], before[1]);
}

/* A tensor that was made in PyTorch's inference mode cannot be written outside it. */
static PyObject *take_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts) {
    PyObject *tensors = ring->ahead.tensors;
    if (!tensors || ring->ahead.slot != slot || ring->ahead.layouts != layouts) return NULL;
    ring->ahead.tensors = NULL;
    if (ring->ahead.inference && exchange_in_inference_mode(route->exchange) < 1) {
        PyErr_Clear();
        Py_CLEAR(tensors);
    }
    return tensors;
}

PyObject *ring_arrays(Ring *ring, int slot, const Route *route, PyObject *layouts,
                      PyObject *offsets, const Deadline *deadline, PyObject **use) {
    if (ring_makes_tensors(ring, route)) {
        PyObject *tensors = take_ahead(ring, slot, route, layouts);
        if (!tensors) tensors = tensors_of(ring, slot, route->exchange, layouts, offsets);
        if (tensors != Py_None) return tensors;
        Py_DECREF(tensors);
    }
    PyObject *arrays = NULL, *made, *limit = deadline_object(deadline);
    if (!limit) return NULL;
    PyObject *pair =
        ASK(ring, "arrays", "iOOOON", slot, route->stream, route->maker, layouts, offsets, limit);
    if (pair && PyArg_ParseTuple(pair, "O!O", &PyList_Type, &arrays, &made))
        REPLACE(*use, Py_NewRef(made));
    else arrays = NULL;
    Py_XINCREF(arrays);
    Py_XDECREF(pair);
    return arrays;
}

PyObject *encode_meta(PyObject *meta, Py_ssize_t body_bytes) {
    PyObject *flat = meta == Py_None ? NULL : tree_flatten(meta), *encoded = NULL;
    if (meta == Py_None) {
        encoded = PyBytes_FromStringAndSize("", 0);
    } else if (flat && PyList_Size(PyTuple_GetItem(flat, 1))) {
        PyObject *name = PyType_GetName(Py_TYPE(PyList_GetItem(PyTuple_GetItem(flat, 1), 0)));
        if (name) PyErr_Format(PyExc_TypeError, "meta holds only plain values, not a %U", name);
        Py_XDECREF(name);
    } else if (flat) {
        encoded = PyObject_CallFunctionObjArgs(linked.encode, PyTuple_GetItem(flat, 0), NULL);
    }
    Py_XDECREF(flat);
    const Py_ssize_t size = encoded ? PyBytes_Size(encoded) + body_bytes : 0;
    if ((size_t)size <= HEADER_ROOM) return encoded;
    Py_DECREF(encoded);
    return PyErr_Format(
        PyExc_ValueError,
        "the message's meta, keys and shapes take %zd bytes, and the limit is %zu; send bulk data "
        "as an array, and many arrays with send_all",
        size, HEADER_ROOM);
}

PyObject *decode_meta(const char *bytes, Py_ssize_t size) {
    if (!size) Py_RETURN_NONE;
    PyObject *skeleton = PyObject_CallFunction(linked.decode_any, "y#", bytes, size),
             *none = PyTuple_New(0);
    PyObject *meta = skeleton && none ? tree_rebuild(skeleton, none) : NULL;
    if (!skeleton && !discard(none_unless_interrupted()))
        MALFORMED("a message's meta cannot be decoded");
    RELEASE(skeleton, none);
    return meta;
}

static PyObject *py_encode_meta(PyObject *module, PyObject *args) {
    PyObject *meta;
    Py_ssize_t body_bytes;
    return PyArg_ParseTuple(args, "On", &meta, &body_bytes) ? encode_meta(meta, body_bytes) : NULL;
}

static PyObject *py_decode_meta(PyObject *module, PyObject *encoded) {
    return PyBytes_Size(encoded) < 0
               ? NULL
               : decode_meta(PyBytes_AsString(encoded), PyBytes_Size(encoded));
}

PyMethodDef meta_functions[] = {
    {"encode_meta", py_encode_meta, METH_VARARGS, NULL},
    {"decode_meta", py_decode_meta, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
