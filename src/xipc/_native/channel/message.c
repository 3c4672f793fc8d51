/* See message.h. receiver.c makes them. */
#include "channel/message.h"

static PyObject *message_enter(PyObject *self, PyObject *unused) {
    ((Message *)self)->seen = 1;
    return Py_NewRef(self);
}

static PyObject *message_release(PyObject *object, PyObject *unused) {
    Message *self = (Message *)object;
    if (release_slot(self->receiving, self->slot, self->seq) < 0) return NULL;
    REPLACE(self->data, Py_NewRef(Py_None));
    Py_RETURN_NONE;
}

static PyObject *message_exit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return message_release(self, NULL);
}

static PyObject *message_confirm(PyObject *object, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"timeout", NULL};
    Message *self = (Message *)object;
    PyObject *timeout = Py_None;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|O:confirm", names, &timeout)) return NULL;
    self->seen = 1;
    return ASK(self->receiving, "confirm", "KO", self->seq, timeout);
}

static PyObject **field_at(PyObject *self, void *offset) {
    ((Message *)self)->seen = 1;
    return (PyObject **)((char *)self + (size_t)offset);
}

static PyObject *message_get(PyObject *self, void *offset) {
    PyObject *value = *field_at(self, offset);
    return Py_NewRef(value ? value : Py_None);
}

static int message_set(PyObject *self, PyObject *value, void *offset) {
    REPLACE(*field_at(self, offset), Py_XNewRef(value));
    return 0;
}

static PyObject *message_seq(PyObject *self, void *unused) {
    ((Message *)self)->seen = 1;
    return PyLong_FromUnsignedLongLong(((Message *)self)->seq);
}

static PyObject *message_repr(Message *self) {
    return PyUnicode_FromFormat("<xipc.Message %llu>", self->seq);
}

static int message_traverse(Message *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(OBJECT(self)));
    Py_VISIT(self->receiving);
    Py_VISIT(self->data);
    Py_VISIT(self->meta);
    return 0;
}

static int message_clear(Message *self) {
    Py_CLEAR(self->data);
    Py_CLEAR(self->meta);
    return 0;
}

/* Ctrl-C can land just as `recv` returns. The unwinding then drops the message unseen. */
static void message_dealloc(Message *self) {
    PyObject_GC_UnTrack(self);
    if (!self->seen && PyErr_Occurred()) put_back_slot(self->receiving, self->slot, self->seq);
    message_clear(self);
    Py_DECREF(OBJECT(self->receiving));
    free_instance(OBJECT(self));
}

static PyMethodDef message_methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"__enter__", message_enter, METH_NOARGS, NULL},
    {"__exit__", FAST(message_exit), NULL},
    {"release", message_release, METH_NOARGS,
     "release($self, /)\n--\n\n"
     "Give the slot back, once the work now on the message's stream has finished.\n"
     "\n"
     "Examples:\n"
     "    >>> seq = tx.send(torch.ones(2))\n"
     "    >>> rx.recv().release()"},
    {"confirm", WITH_KEYWORDS(message_confirm),
     "confirm($self, /, timeout=None)\n--\n\n"
     "Wait until the sender has finished writing it. Call it before you trust a result.\n"
     "\n"
     "Args:\n"
     "    timeout: Seconds to wait. `None` waits for ever.\n"
     "\n"
     "Raises:\n"
     "    PeerLostError: The sender died first, or has disconnected this receiver.\n"
     "    WaitTimeoutError: The time-out passed.\n"
     "\n"
     "Examples:\n"
     "    >>> seq = tx.send(torch.ones(2))\n"
     "    >>> with rx.recv(\"torch\") as msg:\n"
     "    ...     total = msg.data.sum()\n"
     "    ...     msg.confirm()"},
    {0},
};

static PyGetSetDef message_properties[] = {
    {"data", message_get, message_set, "The array, or the tree of them.",
     (void *)offsetof(Message, data)},
    {"meta", message_get, message_set, "The plain values that were sent with it.",
     (void *)offsetof(Message, meta)},
    {"seq", message_seq, NULL, "Its number, counted from 1.", NULL},
    {0},
};

DEFINE_TYPE(message, Message, .name = "xipc.Message", .dealloc = message_dealloc,
            .traverse = message_traverse, .clear = message_clear, .repr = message_repr,
            .methods = message_methods, .properties = message_properties,
            .doc =
                "What `Receiver.recv` gives. Use it in a `with`, or release it.\n"
                "\n"
                "`data` lies in a slot, and is valid for work that is enqueued before the release. "
                "A message that\n"
                "is only dropped keeps its slot.");
