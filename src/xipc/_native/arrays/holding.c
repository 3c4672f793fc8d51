/* See holding.h. */
#include "arrays/holding.h"
#include "core/list.h"
#include "sync/retirer.h"
#include "sync/timeline.h"

static Holding *reached; /* those that have tokens */

static PyObject *lendable_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Lendable *self = (Lendable *)PyType_GenericAlloc(type, 0);
    PyObject *storage;
    int on_host, readonly;
    if (!self) return NULL;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OO&O&O&O&pp",
            KEYWORDS("storage", "ptr", "tensor_ptr", "nbytes", "device", "on_host", "readonly"),
            &storage, as_u64, &self->ptr, as_u64, &self->tensor_ptr, as_u64, &self->nbytes,
            as_place, &self->place, &on_host, &readonly)) {
        Py_DECREF(OBJECT(self));
        return NULL;
    }
    self->storage = Py_NewRef(storage);
    self->on_host = (char)on_host;
    self->readonly = (char)readonly;
    return OBJECT(self);
}

static void lendable_dealloc(Lendable *self) {
    Py_XDECREF(self->storage);
    free_instance(OBJECT(self));
}

static PyMemberDef lendable_members[] = {FIELD(Lendable, storage, T_OBJECT_EX),
                                         FIELD(Lendable, ptr, T_ULONGLONG),
                                         FIELD(Lendable, nbytes, T_ULONGLONG),
                                         {0}};

DEFINE_TYPE(lendable, Lendable, .name = IN_EXT("Lendable"), .new = lendable_new,
            .dealloc = lendable_dealloc, .members = lendable_members);

typedef struct {
    PyObject_HEAD
    Holding *holding;
} Token;

static void token_dealloc(Token *self) {
    Holding *holding = self->holding;
    if (!--holding->tokens) {
        LINK_OUT(holding);
        if (holding->unreached && holding->born == forks) holding->unreached(holding);
    }
    Py_DECREF(OBJECT(holding));
    free_instance(OBJECT(self));
}

DEFINE_TYPE(token, Token, .name = IN_EXT("Token"), .dealloc = token_dealloc);

PyObject *holding_token(Holding *self) {
    Token *token = (Token *)PyType_GenericAlloc(token_type, 0);
    if (!token) return NULL;
    token->holding = (Holding *)Py_NewRef(OBJECT(self));
    if (!self->tokens++) LINK_IN(&reached, self);
    return OBJECT(token);
}

void holding_hide(Holding *self, int hidden) {
    LINK_OUT(self);
    if (!hidden && self->tokens) LINK_IN(&reached, self);
}

Holding *holding_new(Lendable *memory, uint64_t offset, uint64_t nbytes, Stream *stream,
                     PyObject *kept) {
    if (offset > memory->nbytes || nbytes > memory->nbytes - offset) {
        MALFORMED("a message that lies outside its memory");
        return NULL;
    }
    Holding *self = (Holding *)PyType_GenericAlloc(holding_type, 0);
    if (!self) return NULL;
    self->memory = (Lendable *)Py_NewRef(OBJECT(memory));
    self->offset = offset;
    self->nbytes = nbytes;
    self->stream = (Stream *)Py_NewRef(OBJECT(stream));
    self->kept = Py_XNewRef(kept);
    self->born = forks;
    return self;
}

void holding_settle(Holding *self) { Py_CLEAR(self->kept); }

/* Each stream's item holds both `kept` and the mapping, so the last to be through drops them. */
static void retire(Holding *self) {
    const int own = !self->in_order && !self->stream->is_inline;
    if (!own && !self->others) return;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *both = PyTuple_Pack(2, self->kept, self->memory);
    if (!both) Py_INCREF(self->kept); /* a leak is safer than reusing what a stream still reads */
    if (both && own) retire_after(linked.retirer, self->stream, both);
    for (Py_ssize_t i = 0; both && self->others && i < PyList_Size(self->others); i++)
        retire_after(linked.retirer, (Stream *)PyList_GetItem(self->others, i), both);
    Py_XDECREF(both);
    PyErr_Restore(type, error, traceback);
}

static void holding_dealloc(Holding *self) {
    if (self->kept && self->born == forks) retire(self);
    RELEASE(self->kept, self->others, self->stream, self->memory);
    free_instance(OBJECT(self));
}

int holding_rejoin(Holding *self) {
    while (self->others && PyList_Size(self->others)) {
        PyObject *first = PyList_GetSlice(self->others, 0, 1);
        const int result = discard(
            first ? PyObject_CallFunctionObjArgs(linked.follow, self->stream, first, NULL) : NULL);
        Py_XDECREF(first);
        /* It is forgotten only now, so that an interrupted call can be made again. */
        if (result < 0 || PyList_SetSlice(self->others, 0, 1, NULL) < 0) return -1;
    }
    return 0;
}

/* (memory, offset, nbytes, stream, kept, in_order=False) */
static PyObject *py_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *memory, *stream, *kept;
    uint64_t offset, nbytes;
    int in_order = 0;
    if (!PyArg_ParseTuple(args, "O!O&O&O!O|p", lendable_type, &memory, as_u64, &offset, as_u64,
                          &nbytes, stream_type, &stream, &kept, &in_order))
        return NULL;
    Holding *self = holding_new((Lendable *)memory, offset, nbytes, (Stream *)stream, kept);
    if (self) self->in_order = (char)in_order;
    return OBJECT(self);
}

/* Enqueues a copy of all its bytes to that address. */
static PyObject *py_copy_to(PyObject *object, PyObject *address) {
    const Holding *self = (Holding *)object;
    Copy copy = {0, self->memory->ptr + self->offset, self->nbytes};
    if (!as_u64(address, &copy.dst) || (copy.nbytes && stream_copy(self->stream, &copy, 1) < 0))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *py_add_stream(PyObject *object, PyObject *stream) {
    Holding *self = (Holding *)object;
    if (!expect_type(stream, stream_type)) return NULL;
    int known = ((Stream *)stream)->is_inline || same_stream(self->stream, (Stream *)stream);
    for (Py_ssize_t i = 0; !known && self->others && i < PyList_Size(self->others); i++)
        known = same_stream((Stream *)PyList_GetItem(self->others, i), (Stream *)stream);
    if (!known && !self->others && !(self->others = PyList_New(0))) return NULL;
    return !known && PyList_Append(self->others, stream) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_others(PyObject *self, void *unused) {
    PyObject *others = ((Holding *)self)->others;
    return others ? PyList_AsTuple(others) : PyTuple_New(0);
}

static PyObject *py_token(PyObject *self, PyObject *unused) {
    return holding_token((Holding *)self);
}

static PyObject *py_rejoin(PyObject *self, PyObject *unused) {
    return holding_rejoin((Holding *)self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_settle(PyObject *self, PyObject *unused) {
    holding_settle((Holding *)self);
    Py_RETURN_NONE;
}

static PyMethodDef holding_methods[] = {
    {"token", py_token, METH_NOARGS, NULL},      {"copy_to", py_copy_to, METH_O, NULL},
    {"add_stream", py_add_stream, METH_O, NULL}, {"rejoin", py_rejoin, METH_NOARGS, NULL},
    {"settle", py_settle, METH_NOARGS, NULL},    {0},
};

static PyMemberDef holding_members[] = {
    FIELD(Holding, memory, T_OBJECT_EX),
    FIELD(Holding, offset, T_ULONGLONG),
    FIELD(Holding, nbytes, T_ULONGLONG),
    FIELD(Holding, stream, T_OBJECT_EX),
    FIELD(Holding, tokens, T_PYSSIZET),
    {"reserved", T_BOOL, offsetof(Holding, reserved), 0, NULL},
    {0},
};

static PyGetSetDef holding_properties[] = {{"others", py_others, NULL, NULL, NULL}, {0}};

DEFINE_TYPE(holding, Holding, .name = IN_EXT("Holding"), .new = py_new, .dealloc = holding_dealloc,
            .methods = holding_methods, .members = holding_members,
            .properties = holding_properties);

static int reaches(const Holding *self, uint64_t address) {
    return self->born == forks &&
           address - (self->memory->tensor_ptr + self->offset) < self->nbytes;
}

int is_held(uint64_t address) {
    const Holding *each = reached;
    while (each && !reaches(each, address)) each = each->next;
    return each != NULL;
}

/* The holdings whose arrays can reach an address. Two readers of one message may each have one. */
static PyObject *holdings_at(PyObject *module, PyObject *argument) {
    uint64_t address;
    PyObject *found = as_u64(argument, &address) ? PyList_New(0) : NULL;
    for (Holding *each = reached; found && each; each = each->next)
        if (reaches(each, address) && PyList_Append(found, OBJECT(each)) < 0) Py_CLEAR(found);
    return found;
}

static PyObject *reached_holdings(PyObject *module, PyObject *unused) {
    PyObject *found = PyList_New(0);
    for (Holding *each = reached; found && each; each = each->next)
        if (each->born == forks && PyList_Append(found, OBJECT(each)) < 0) Py_CLEAR(found);
    return found;
}

/* (stream, pairs): fills each pair's holding from its address, in as few launches as there can be.
 */
static PyObject *fill_holdings(PyObject *module, PyObject *args) {
    PyObject *stream, *pairs;
    Copy copies[MOST_COPIES];
    size_t count = 0;
    if (!PyArg_ParseTuple(args, "O!O!", stream_type, &stream, &PyList_Type, &pairs)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(pairs); i++) {
        Holding *to;
        uint64_t from;
        if (!PyArg_ParseTuple(PyList_GetItem(pairs, i), "O!O&", holding_type, &to, as_u64, &from))
            return NULL;
        if (to->nbytes) copies[count++] = (Copy){to->memory->ptr + to->offset, from, to->nbytes};
        if (count < MOST_COPIES && i + 1 < PyList_Size(pairs)) continue;
        if (count && stream_copy((Stream *)stream, copies, count) < 0) return NULL;
        count = 0;
    }
    Py_RETURN_NONE;
}

PyMethodDef holding_functions[] = {
    {"fill_holdings", fill_holdings, METH_VARARGS, NULL},
    {"holdings_at", holdings_at, METH_O, NULL},
    {"reached_holdings", reached_holdings, METH_NOARGS, NULL},
    {0},
};
