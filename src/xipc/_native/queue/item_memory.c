/* ItemMemory: the MessageMemory of a queue's items or replies, on which Python takes the steps. */
#include "arrays/message_memory.h"
#include "sync/retirer.h"

/* `Tensors`, with the attributes of Python's Outgoing. */
typedef struct {
    PyObject_HEAD
    Tensors tensors;
    Stream *stream; /* borrowed from the tensors' route */
    PyObject *retirer;
} Usual;

extern PyTypeObject *usual_type;

static PyObject *usual_copy_to(Usual *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t ptr;
    if (!expect_arguments(count, 2) || !as_u64(args[0], &ptr) ||
        tensors_copy(&self->tensors, ptr, self->retirer) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *usual_holds_the_caller(PyObject *self, void *unused) {
    return PyBool_FromLong(((Usual *)self)->stream->is_inline);
}

static void usual_dealloc(Usual *self) {
    tensors_clear(&self->tensors);
    Py_DECREF(self->retirer);
    free_instance(OBJECT(self));
}

static PyMethodDef usual_methods[] = {{"copy_to", FAST(usual_copy_to), NULL}, {0}};
static PyGetSetDef usual_properties[] = {
    {"holds_the_caller", usual_holds_the_caller, NULL, NULL, NULL}, {0}};

static PyMemberDef usual_members[] = {
    {"body", T_OBJECT_EX, offsetof(Usual, tensors.body), READONLY, NULL},
    {"nbytes", T_ULONGLONG, offsetof(Usual, tensors.nbytes), READONLY, NULL},
    {"stream", T_OBJECT_EX, offsetof(Usual, stream), READONLY, NULL},
    {0},
};

DEFINE_TYPE(usual, Usual, .name = IN_EXT("Usual"), .dealloc = usual_dealloc,
            .methods = usual_methods, .members = usual_members, .properties = usual_properties);

/* (skeleton, leaves, exchange, retirer) gives None unless it is the usual message. */
static PyObject *py_read(MessageMemory *self, PyObject *const *args, Py_ssize_t count) {
    Tensors tensors;
    if (!expect_arguments(count, 4) || !expect_type(args[3], retirer_type)) return NULL;
    const int usual = tensors_read(self, args[0], args[1], args[2], &tensors);
    if (usual <= 0) return usual ? NULL : Py_NewRef(Py_None);
    Usual *made = memory_track(self, tensors.route->stream) < 0
                      ? NULL
                      : (Usual *)PyType_GenericAlloc(usual_type, 0);
    if (!made) {
        tensors_clear(&tensors);
        return NULL;
    }
    made->tensors = tensors;
    made->stream = tensors.route->stream;
    made->retirer = Py_NewRef(args[3]);
    return OBJECT(made);
}

/* (framework, stream) */
static PyObject *py_route(MessageMemory *self, PyObject *const *args, Py_ssize_t count) {
    Route *route = expect_arguments(count, 2) ? memory_route(self, args[0], args[1]) : NULL;
    if (route && memory_track(self, route->stream) < 0) Py_CLEAR(route);
    return OBJECT(route);
}

/* (route, owner, start, layouts, offsets) gives None if Python is to make the arrays. */
static PyObject *py_tensors(MessageMemory *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t start;
    if (!expect_arguments(count, 5) || !expect_type(args[0], route_type) ||
        !as_u64(args[2], &start))
        return NULL;
    const Route *route = (Route *)args[0];
    if (!memory_makes_tensors(self, route)) Py_RETURN_NONE;
    return memory_tensors(self, args[1], start, route->exchange, args[3], args[4]);
}

static int item_memory_init(MessageMemory *self, PyObject *args, PyObject *kwargs) {
    PyObject *fields;
    return PyArg_ParseTuple(args, "O", &fields) ? memory_init(self, fields) : -1;
}

static void item_memory_dealloc(MessageMemory *self) {
    memory_clear(self);
    free_instance(OBJECT(self));
}

static PyMethodDef item_memory_methods[] = {
    {"read_usual", FAST(py_read), NULL},
    {"route", FAST(py_route), NULL},
    {"tensors", FAST(py_tensors), NULL},
    {0},
};

DEFINE_TYPE(item_memory, MessageMemory, .name = IN_EXT("ItemMemory"), .init = item_memory_init,
            .dealloc = item_memory_dealloc, .methods = item_memory_methods);
