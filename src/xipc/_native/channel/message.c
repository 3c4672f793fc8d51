/* See message.h. receiver.c makes them. */
#include "channel/message.h"
#include "core/watch.h"

static Receiving *detach(Message *self, Holding **holding) {
    Receiving *receiving = self->receiving;
    *holding = self->holding;
    self->receiving = NULL;
    self->holding = NULL;
    REPLACE(self->data, NULL);
    return receiving;
}

static int message_end(Message *self, int in_a_call) {
    Holding *holding;
    Receiving *receiving = detach(self, &holding);
    int result = 0;
    if (receiving && receiving->ring.born == forks)
        result = end_slot(receiving, self->slot, holding, in_a_call);
    else if (receiving && in_a_call) result = ring_check_fork(&receiving->ring);
    RELEASE(holding, receiving);
    return result;
}

void message_put_back(Message *self) {
    Receiving *receiving = self->receiving;
    Holding *holding;
    if (!receiving || receiving->ring.born != forks || receiving->ring.closed) return;
    detach(self, &holding);
    set_slot_state(receiving, self->slot, CLAIMED);
    cell_interrupt(receiving->ring.filled->cell);
    RELEASE(holding, receiving);
}

/* It is not yet seen: from Python 3.14 on, Ctrl-C can land between this and the block. */
static PyObject *message_enter(PyObject *self, PyObject *unused) { return Py_NewRef(self); }

static PyObject *message_release(PyObject *self, PyObject *unused) {
    return message_end((Message *)self, 1) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *message_exit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    return message_release(self, NULL);
}

static PyObject *message_confirm(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *timeout = Py_None;
    Deadline deadline;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|O:confirm", KEYWORDS("timeout"), &timeout) ||
        deadline_from(timeout, &deadline) < 0)
        return NULL;
    ((Message *)self)->seen = 1;
    Py_RETURN_NONE;
}

static void *field_at(PyObject *self, void *offset) {
    ((Message *)self)->seen = 1;
    return (char *)self + (size_t)offset;
}

static PyObject *message_get(PyObject *self, void *offset) {
    PyObject *value = *(PyObject **)field_at(self, offset);
    return Py_NewRef(value ? value : Py_None);
}

static int message_set(PyObject *self, PyObject *value, void *offset) {
    REPLACE(*(PyObject **)field_at(self, offset), Py_XNewRef(value));
    return 0;
}

static PyObject *message_number(PyObject *self, void *offset) {
    return PyLong_FromUnsignedLongLong(*(uint64_t *)field_at(self, offset));
}

static PyObject *message_time(PyObject *self, void *offset) {
    return PyFloat_FromDouble(*(double *)field_at(self, offset));
}

static PyObject *message_repr(Message *self) {
    return PyUnicode_FromFormat("<xipc.Message %llu>", self->seq);
}

static int message_traverse(Message *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(OBJECT(self)));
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
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (!self->seen && type) message_put_back(self);
    message_end(self, 0);
    PyErr_Restore(type, error, traceback);
    message_clear(self);
    free_instance(OBJECT(self));
}

static PyMethodDef message_methods[] = {
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {"__enter__", message_enter, METH_NOARGS, NULL},
    {"__exit__", FAST(message_exit), NULL},
    {"release", message_release, METH_NOARGS,
     "release($self, /)\n--\n\n"
     "End the message, so that the sender can go on. Its arrays stay valid.\n"
     "\n"
     "Examples:\n"
     "    >>> seq = tx.send(torch.ones(2))\n"
     "    >>> rx.recv().release()"},
    {"confirm", WITH_KEYWORDS(message_confirm),
     "confirm($self, /, timeout=None)\n--\n\n"
     "Do nothing: a message is given out only when it is whole.\n"
     "\n"
     "Args:\n"
     "    timeout: It is never needed.\n"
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
    {"seq", message_number, NULL, "Its number, counted from 1 by each sender.",
     (void *)offsetof(Message, seq)},
    {"epoch", message_number, NULL, "The `Sender.epoch` of its sender.",
     (void *)offsetof(Message, epoch)},
    {"time", message_time, NULL, "The sender's `time.monotonic()` when it sent it.",
     (void *)offsetof(Message, time)},
    {0},
};

DEFINE_TYPE(
    message, Message, .name = "xipc.Message", .dealloc = message_dealloc,
    .traverse = message_traverse, .clear = message_clear, .repr = message_repr,
    .methods = message_methods, .properties = message_properties,
    .doc = "What `Receiver.recv` gives. It ends with its `with`, its release, or when it is "
           "dropped.\n"
           "\n"
           "`data` is `None` from then on, but arrays that were taken from it keep their values.");
