/* ItemMemory: the MessageMemory of a queue's items or replies, on which Python takes the steps. */
#include "arrays/layout.h"
#include "arrays/message_memory.h"
#include "sync/retirer.h"

/* `Tensors`, with the attributes of Python's Outgoing. */
typedef struct {
    PyObject_HEAD
    Tensors tensors;
    Stream *stream; /* borrowed from the tensors' route */
    PyObject *retirer, *leaves;
    Place place;
} Usual;

extern PyTypeObject *usual_type;

static PyObject *usual_copy_to(Usual *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t ptr;
    if (!expect_arguments(count, 2) || !as_u64(args[0], &ptr) ||
        tensors_copy(&self->tensors, ptr, self->retirer) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* Whether the leaves still fill the copies exactly, which then get their present addresses. */
static int aim_again(Tensors *tensors, PyObject *ptrs, PyObject *layouts) {
    size_t count = 0;
    for (Py_ssize_t i = 0; i < PyList_Size(ptrs); i++) {
        PyObject *layout = PyList_GetItem(layouts, i);
        uint64_t nbytes;
        if (!as_u64(PyTuple_GetItem(layout, NBYTES_OF), &nbytes)) return 0;
        if (!nbytes) continue;
        if (count == tensors->count || nbytes != tensors->copies[count].nbytes ||
            PyTuple_GetItem(layout, CONTIGUOUS) != Py_True ||
            !as_u64(PyList_GetItem(ptrs, i), &tensors->copies[count++].src))
            return 0;
    }
    return count == tensors->count;
}

/* For after a wait: `share_memory_` gives a storage new memory, and frees the old. */
static PyObject *usual_read_again(PyObject *object, PyObject *unused) {
    Usual *self = (Usual *)object;
    if (!self->tensors.count || !self->tensors.may_move) Py_RETURN_NONE;
    PyObject *found = leaves_read(self->tensors.source, self->leaves, self->place);
    if (!found) return NULL;
    if (found != Py_None &&
        aim_again(&self->tensors, PyTuple_GetItem(found, 0), PyTuple_GetItem(found, 1)))
        REPLACE(self->tensors.keepers, Py_NewRef(PyTuple_GetItem(found, 2)));
    else if (!PyErr_Occurred())
        fail(PyExc_ValueError, "a tensor was resized or freed while the call waited for room");
    Py_DECREF(found);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *usual_holds_the_caller(PyObject *self, void *unused) {
    return PyBool_FromLong(((Usual *)self)->stream->is_inline);
}

static void usual_dealloc(Usual *self) {
    tensors_clear(&self->tensors);
    RELEASE(self->retirer, self->leaves);
    free_instance(OBJECT(self));
}

static PyMethodDef usual_methods[] = {{"copy_to", FAST(usual_copy_to), NULL},
                                      {"read_again", usual_read_again, METH_NOARGS, NULL},
                                      {0}};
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

/* (skeleton, leaves, retirer) gives None unless it is the usual message. */
static PyObject *py_read(MessageMemory *self, PyObject *const *args, Py_ssize_t count) {
    Tensors tensors;
    if (!expect_arguments(count, 3) || !expect_type(args[2], retirer_type)) return NULL;
    const int usual = tensors_read(self, args[0], args[1], &tensors);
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
    made->leaves = Py_NewRef(args[1]);
    made->place = self->place;
    made->retirer = Py_NewRef(args[2]);
    return OBJECT(made);
}

/* (framework, stream) */
static PyObject *py_route(MessageMemory *self, PyObject *const *args, Py_ssize_t count) {
    Route *route = expect_arguments(count, 2) ? memory_route(self, args[0], args[1]) : NULL;
    if (route && memory_track(self, route->stream) < 0) Py_CLEAR(route);
    return OBJECT(route);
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
    {0},
};

DEFINE_TYPE(item_memory, MessageMemory, .name = IN_EXT("ItemMemory"), .init = item_memory_init,
            .dealloc = item_memory_dealloc, .methods = item_memory_methods);
