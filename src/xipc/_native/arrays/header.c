/* See header.h. */
#include "arrays/header.h"
#include "arrays/layout.h"
#include "arrays/tree.h"
#include "core/ring.h"

int write_header(char *header, size_t room, PyObject *body, PyObject *meta) {
    const Py_ssize_t sizes[] = {PyBytes_Size(body), PyBytes_Size(meta)};
    if (sizes[0] < 0 || sizes[1] < 0) return -1;
    if ((size_t)(sizes[0] + sizes[1]) > room) return fail(PyExc_ValueError, "too large a header");
    const Head head = {(uint32_t)sizes[0], (uint32_t)sizes[1]};
    memcpy(header, &head, sizeof head);
    memcpy(header + sizeof head, PyBytes_AsString(body), head.body);
    memcpy(header + sizeof head + head.body, PyBytes_AsString(meta), head.meta);
    return 0;
}

int check_head(const Head *head, size_t room) {
    const uint64_t size = (uint64_t)head->body + head->meta;
    return size <= room ? 0 : MALFORMED("a message's header claims %llu bytes", size);
}

/* The layout of one [dtype, shape] of a body, if it lies within `room` at that offset. */
static PyObject *layout_at(PyObject *shape, PyObject *offset, uint64_t room) {
    PyObject *fields = PyObject_CallFunctionObjArgs(linked.astuple, shape, NULL), *layout = NULL;
    uint64_t start, nbytes;
    if (fields)
        layout = PyObject_CallFunctionObjArgs(linked.layout_of, PyTuple_GetItem(fields, 0),
                                              PyTuple_GetItem(fields, 1), Py_None, NULL);
    if (layout && (!as_u64(offset, &start) ||
                   !as_u64(PyTuple_GetItem(layout, NBYTES_OF), &nbytes) || start + nbytes > room))
        Py_CLEAR(layout);
    Py_XDECREF(fields);
    return layout;
}

static PyObject *decode_anew(PyObject *encoded, uint64_t nbytes) {
    PyObject *body = PyObject_CallFunctionObjArgs(linked.decode_body, encoded, NULL), *shapes,
             *offsets, *skeleton;
    PyObject *fields = body ? PyObject_CallFunctionObjArgs(linked.astuple, body, NULL) : NULL,
             *layouts = NULL;
    if (fields && PyArg_UnpackTuple(fields, "", 3, 3, &shapes, &offsets, &skeleton) &&
        PyList_Size(shapes) == PyTuple_Size(offsets))
        layouts = PyTuple_New(PyList_Size(shapes));
    for (Py_ssize_t i = 0; layouts && i < PyList_Size(shapes); i++) {
        PyObject *layout =
            layout_at(PyList_GetItem(shapes, i), PyTuple_GetItem(offsets, i), nbytes);
        if (!layout || PyTuple_SetItem(layouts, i, layout) < 0) Py_CLEAR(layouts);
    }
    PyObject *contents = layouts ? PyTuple_Pack(3, layouts, offsets, skeleton) : NULL;
    RELEASE(body, fields, layouts);
    if (!contents && !PyErr_ExceptionMatches(PyExc_MemoryError) &&
        !discard(none_unless_interrupted()))
        MALFORMED("a message's shapes cannot be decoded, or do not fit its slot");
    return contents;
}

PyObject *decode_body(LastBody *last, const char *bytes, size_t size, uint64_t nbytes) {
    last->repeated = last->encoded && last->nbytes == nbytes &&
                     (size_t)PyBytes_Size(last->encoded) == size &&
                     !memcmp(PyBytes_AsString(last->encoded), bytes, size);
    if (last->repeated) return Py_NewRef(last->contents);
    PyObject *encoded = PyBytes_FromStringAndSize(bytes, (Py_ssize_t)size);
    PyObject *contents = encoded ? decode_anew(encoded, nbytes) : NULL;
    if (!contents) {
        Py_XDECREF(encoded);
        return NULL;
    }
    const LastBody before = *last;
    *last = (LastBody){encoded, Py_NewRef(contents), nbytes, 0};
    RELEASE(before.encoded, before.contents);
    return contents;
}

PyObject *encode_meta(PyObject *meta, Py_ssize_t body_bytes, size_t room) {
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
    if ((size_t)size <= room) return encoded;
    Py_DECREF(encoded);
    return PyErr_Format(
        PyExc_ValueError,
        "the message's meta, keys and shapes take %zd bytes, and the limit is %zu; send bulk data "
        "as an array, and many arrays with send_all",
        size, room);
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
    Py_ssize_t body_bytes, room = HEADER_ROOM;
    if (!PyArg_ParseTuple(args, "On|n", &meta, &body_bytes, &room)) return NULL;
    return encode_meta(meta, body_bytes, (size_t)room);
}

static PyObject *py_decode_meta(PyObject *module, PyObject *encoded) {
    return PyBytes_Size(encoded) < 0
               ? NULL
               : decode_meta(PyBytes_AsString(encoded), PyBytes_Size(encoded));
}

PyMethodDef meta_functions[] = {
    {"encode_meta", py_encode_meta, METH_VARARGS, NULL},
    {"decode_meta", py_decode_meta, METH_O, NULL},
    {0},
};
