/* See anchor.h. */
#include "sharing/anchor.h"

#define MOST_MEMORY_BYTES 64

typedef struct {
    PyObject_HEAD
    PyObject *owner;
    PyObject *key; /* in `anchors`, or NULL */
    char *fields;  /* the storage's, while it is marked */
} Anchor;

extern PyTypeObject *anchor_type;
static PyObject *anchors; /* their addresses, by their owners' */

/* PyTorch's storages. The offsets are into the C++ object at `_cdata`. */
static struct {
    PyObject *type, *cdata_name;
    Py_ssize_t memory, memory_bytes, resizable;
} storages;

static char *fields_of(PyObject *storage) {
    PyObject *cdata = PyObject_GetAttr(storage, storages.cdata_name);
    char *fields = cdata ? PyLong_AsVoidPtr(cdata) : NULL;
    Py_XDECREF(cdata);
    if (!fields && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a null storage");
    return fields;
}

static int mark(Anchor *self) {
    char *fields = fields_of(self->owner);
    if (!fields || !fields[storages.resizable]) return fields ? 0 : -1;
    self->fields = fields;
    fields[storages.resizable] = 0;
    return 0;
}

/* Leaves the owner as it was found. */
static void let_go(Anchor *self) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (self->key && PyDict_DelItem(anchors, self->key) < 0) PyErr_Clear();
    Py_CLEAR(self->key);
    if (self->fields) self->fields[storages.resizable] = 1;
    self->fields = NULL;
    PyErr_Restore(type, error, traceback);
}

PyObject *anchor_of(PyObject *owner) {
    PyObject *key = anchors || (anchors = PyDict_New()) ? PyLong_FromVoidPtr(owner) : NULL;
    PyObject *address = key ? PyDict_GetItem(anchors, key) : NULL;
    if (!key || address) {
        Py_XDECREF(key);
        return address ? Py_NewRef(OBJECT(PyLong_AsVoidPtr(address))) : NULL;
    }
    Anchor *self = (Anchor *)PyType_GenericAlloc(anchor_type, 0);
    if (self) {
        self->owner = Py_NewRef(owner);
        self->key = Py_NewRef(key);
        address = PyLong_FromVoidPtr(self);
    }
    if (!address || PyDict_SetItem(anchors, key, address) < 0 ||
        (OBJECT(Py_TYPE(owner)) == storages.type && mark(self) < 0))
        Py_CLEAR(self);
    RELEASE(key, address);
    return OBJECT(self);
}

static void anchor_dealloc(Anchor *self) {
    let_go(self);
    Py_DECREF(self->owner);
    free_instance(OBJECT(self));
}

/* Exchanges the marked storage's memory with that of a new one, which becomes the owner. */
static PyObject *py_swap(PyObject *object, PyObject *fresh) {
    Anchor *self = (Anchor *)object;
    if (!self->fields) return PyErr_Format(PyExc_RuntimeError, "this storage is not resizable");
    char *theirs = expect_type(fresh, (PyTypeObject *)storages.type) ? fields_of(fresh) : NULL;
    if (!theirs) return NULL;
    char *ours = self->fields + storages.memory, between[MOST_MEMORY_BYTES];
    const size_t size = (size_t)storages.memory_bytes;
    memcpy(between, ours, size);
    memmove(ours, theirs + storages.memory, size);
    memcpy(theirs + storages.memory, between, size);
    let_go(self);
    REPLACE(self->owner, Py_NewRef(fresh));
    Py_RETURN_NONE;
}

static PyObject *py_reached(PyObject *self, void *unused) {
    return PyBool_FromLong(Py_REFCNT(((Anchor *)self)->owner) > 1);
}

static PyObject *py_marks(PyObject *self, void *unused) {
    return PyBool_FromLong(((Anchor *)self)->fields != NULL);
}

static PyMethodDef anchor_methods[] = {{"swap", py_swap, METH_O, NULL}, {0}};
static PyMemberDef anchor_members[] = {FIELD(Anchor, owner, T_OBJECT_EX), {0}};
static PyGetSetDef anchor_properties[] = {
    {"reached", py_reached, NULL, NULL, NULL}, {"marks", py_marks, NULL, NULL, NULL}, {0}};

DEFINE_TYPE(anchor, Anchor, .name = IN_EXT("Anchor"), .dealloc = anchor_dealloc,
            .methods = anchor_methods, .members = anchor_members, .properties = anchor_properties);

static PyObject *py_anchor(PyObject *module, PyObject *owner) { return anchor_of(owner); }

/* (type, memory, memory_bytes, resizable) */
static PyObject *mark_storages(PyObject *module, PyObject *args) {
    PyObject *type;
    Py_ssize_t memory, memory_bytes, resizable;
    if (!PyArg_ParseTuple(args, "O!nnn", &PyType_Type, &type, &memory, &memory_bytes, &resizable))
        return NULL;
    if (memory_bytes < 0 || memory_bytes > MOST_MEMORY_BYTES)
        return PyErr_Format(PyExc_ValueError, "cannot swap %zd bytes", memory_bytes);
    REPLACE(storages.cdata_name, PyUnicode_InternFromString("_cdata"));
    if (!storages.cdata_name) return NULL;
    storages.memory = memory;
    storages.memory_bytes = memory_bytes;
    storages.resizable = resizable;
    REPLACE(storages.type, Py_NewRef(type));
    Py_RETURN_NONE;
}

PyMethodDef anchor_functions[] = {
    {"anchor", py_anchor, METH_O, NULL},
    {"mark_storages", mark_storages, METH_VARARGS, NULL},
    {0},
};
