/* Finding a call's stream, and copying the usual message in. */
#include "arrays/message_memory.h"
#include "arrays/exchange.h"
#include "arrays/holding.h"
#include "arrays/layout.h"
#include "core/header.h"
#include "sync/retirer.h"
#include "sync/timeline.h"

#define LITTLE (1 << 20) /* bytes */

static PyObject *route_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *maker, *stream, *from_dlpack = Py_None, *current = Py_None;
    int reusable = 0;
    if (!PyArg_ParseTuple(args, "OO!|pOO", &maker, stream_type, &stream, &reusable, &from_dlpack,
                          &current))
        return NULL;
    Route *self = (Route *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->maker = Py_NewRef(maker);
    self->from_dlpack = Py_NewRef(from_dlpack);
    self->stream = (Stream *)Py_NewRef(stream);
    self->reusable = reusable;
    self->current = Py_NewRef(current);
    self->exchange = maker == Py_None ? Py_NewRef(Py_None) : attribute(maker, "exchange");
    if (!self->exchange ||
        (self->exchange != Py_None && !expect_type(self->exchange, exchange_type)))
        Py_CLEAR(self);
    return OBJECT(self);
}

static void route_dealloc(Route *self) {
    RELEASE(self->maker, self->exchange, self->from_dlpack, self->stream, self->current);
    free_instance(OBJECT(self));
}

static PyMemberDef route_members[] = {
    FIELD(Route, maker, T_OBJECT_EX), FIELD(Route, stream, T_OBJECT_EX), {0}};

DEFINE_TYPE(route, Route, .name = IN_EXT("Route"), .new = route_new, .dealloc = route_dealloc,
            .members = route_members);

int memory_init(MessageMemory *memory, PyObject *fields) {
    int on_host;
    if (memory->is_set_up) return fail(PyExc_TypeError, "it is set up already");
    if (!parse_fields(fields, "O&p", KEYWORDS("device", "on_host"), as_place, &memory->place,
                      &on_host))
        return -1;
    memory->is_set_up = 1;
    memory->on_host = (char)on_host;
    return 0;
}

void memory_clear(MessageMemory *memory) {
    RELEASE(memory->framework, memory->resolved, memory->array_class, memory->source,
            memory->tracked);
}

static int is_current(const MessageMemory *memory, const Route *route) {
    uint64_t handle = 0;
    if (route->current != Py_None) {
        PyObject *number = PyObject_CallNoArgs(route->current);
        const int read = number && as_u64(number, &handle);
        Py_XDECREF(number);
        if (!read) return -1;
    } else if (route->exchange != Py_None && !memory->on_host &&
               exchange_stream(route->exchange, memory->place, &handle) < 0) {
        return -1;
    }
    return stream_is_named(route->stream, handle);
}

Route *memory_route(MessageMemory *memory, PyObject *framework, PyObject *stream) {
    const Py_ssize_t modules = PyDict_Size(PyImport_GetModuleDict());
    if (stream == Py_None && framework == memory->framework && modules == memory->modules) {
        Route *last = (Route *)Py_NewRef(OBJECT(memory->resolved));
        const int same = is_current(memory, last);
        if (same > 0) return last;
        Py_DECREF(OBJECT(last));
        if (same < 0) return NULL;
    }
    Route *route = (Route *)ASK(memory, "resolve", "OO", framework, stream);
    if (route && !expect_type(OBJECT(route), route_type)) Py_CLEAR(route);
    if (route && route->reusable) {
        void *before[] = {memory->framework, memory->resolved};
        memory->framework = Py_NewRef(framework);
        memory->resolved = (Route *)Py_NewRef(OBJECT(route));
        memory->modules = modules;
        release_all(before, 2);
    }
    return route;
}

int memory_track(MessageMemory *memory, Stream *stream) {
    if (same_stream(memory->tracked, stream) && memory->tracked->owner == stream->owner) return 0;
    if (CALL(memory, "track", "O", stream) < 0) return -1;
    REPLACE(memory->tracked, Py_NewRef(OBJECT(stream)));
    return 0;
}

/* Sets the body, unless a tensor is not contiguous. */
static void lay_out(PyObject *skeleton, PyObject *ptrs, PyObject *layouts, Tensors *tensors) {
    const Py_ssize_t count = PyList_Size(ptrs);
    PyObject *shapes = PyList_New(count), *offsets = PyList_New(count);
    Py_ssize_t i = 0;
    for (; shapes && offsets && i < count; i++) {
        PyObject *layout = PyList_GetItem(layouts, i), *shape, *offset;
        Copy copy = {0};
        if (PyTuple_GetItem(layout, CONTIGUOUS) != Py_True ||
            !as_u64(PyList_GetItem(ptrs, i), &copy.src) ||
            !as_u64(PyTuple_GetItem(layout, NBYTES_OF), &copy.nbytes))
            break;
        if (copy.nbytes) {
            copy.dst = place_after(tensors->nbytes);
            tensors->nbytes = copy.dst + copy.nbytes;
            tensors->copies[tensors->count++] = copy;
        }
        if (!(shape = PyTuple_GetSlice(layout, DTYPE, SHAPE + 1)) ||
            PyList_SetItem(shapes, i, shape) < 0)
            break;
        if (!(offset = PyLong_FromUnsignedLongLong(copy.dst)) ||
            PyList_SetItem(offsets, i, offset) < 0)
            break;
    }
    if (shapes && offsets && i == count)
        tensors->body = PyObject_CallFunction(linked.encode, "((OOO))", shapes, offsets, skeleton);
    RELEASE(shapes, offsets);
}

enum { FRAMEWORK, READER, PREPARE, MAY_MOVE, FOREIGN }; /* the fields of a Source */

/* Appends the leaf's pointer, layout and keeper to the three lists; 0 if it is not at `place`. */
static int describe(PyObject *reader, PyObject *leaf, Place place, PyObject *lists) {
    static const int fields[] = {0, 2, 3}; /* of a Described */
    PyObject *described = PyObject_CallFunctionObjArgs(reader, leaf, NULL);
    Place found;
    int here = described && described != Py_None && PyTuple_Size(described) == 5 &&
               as_place(PyTuple_GetItem(described, 1), &found) && found.type == place.type &&
               found.id == place.id;
    for (int i = 0; here && i < 3; i++)
        here = !PyList_Append(PyTuple_GetItem(lists, i), PyTuple_GetItem(described, fields[i]));
    Py_XDECREF(described);
    return here;
}

PyObject *leaves_read(PyObject *source, PyObject *leaves, Place place) {
    PyObject *reader = PyTuple_GetItem(source, READER), *prepare = PyTuple_GetItem(source, PREPARE);
    if (!prepare ||
        (prepare != Py_None && discard(PyObject_CallFunctionObjArgs(prepare, leaves, NULL)) < 0))
        return NULL;
    if (Py_TYPE(reader) == exchange_type) return exchange_read_all(reader, leaves, place);
    PyObject *lists = Py_BuildValue("[][][]");
    for (Py_ssize_t i = 0; lists && i < PyList_Size(leaves); i++) {
        PyObject *leaf = PyList_GetItem(leaves, i);
        if (Py_TYPE(leaf) == Py_TYPE(PyList_GetItem(leaves, 0)) &&
            describe(reader, leaf, place, lists))
            continue;
        Py_DECREF(lists);
        return none_if_refused();
    }
    return lists;
}

static PyObject *source_for(MessageMemory *memory, PyObject *leaf) {
    PyObject *type = OBJECT(Py_TYPE(leaf));
    if (type == memory->array_class) return Py_NewRef(memory->source);
    PyObject *source = ASK(memory, "source_of", "O", type);
    if (!source) return NULL;
    void *before[] = {memory->array_class, memory->source};
    memory->array_class = Py_NewRef(type);
    memory->source = Py_NewRef(source);
    release_all(before, 2);
    return source;
}

int tensors_read(MessageMemory *memory, PyObject *skeleton, PyObject *leaves, Tensors *tensors) {
    const Py_ssize_t count = PyList_Size(leaves);
    if (count < 0 || count > MOST_COPIES) return count < 0 ? -1 : 0;
    PyObject *source = count ? source_for(memory, PyList_GetItem(leaves, 0)) : NULL;
    if (count && (!source || source == Py_None)) return discard(source);
    PyObject *found = count ? leaves_read(source, leaves, memory->place) : Py_BuildValue("[][][]");
    if (!found || found == Py_None) {
        Py_XDECREF(source);
        return discard(found);
    }
    tensors->body = NULL;
    tensors->nbytes = tensors->count = 0;
    tensors->source = source;
    tensors->may_move = count && PyTuple_GetItem(source, MAY_MOVE) == Py_True;
    tensors->foreign = count && PyTuple_GetItem(source, FOREIGN) == Py_True;
    tensors->keepers = Py_NewRef(PyTuple_GetItem(found, 2));
    tensors->route =
        memory_route(memory, count ? PyTuple_GetItem(source, FRAMEWORK) : Py_None, Py_None);
    if (tensors->route && (!memory->on_host || tensors->route->stream->is_inline))
        lay_out(skeleton, PyTuple_GetItem(found, 0), PyTuple_GetItem(found, 1), tensors);
    Py_DECREF(found);
    if (tensors->body) return 1;
    tensors_clear(tensors);
    return PyErr_Occurred() ? -1 : 0;
}

int tensors_copy(const Tensors *tensors, uint64_t to, PyObject *retirer) {
    Stream *stream = tensors->route->stream;
    Copy copies[MOST_COPIES];
    if (!tensors->count) return 0;
    for (size_t i = 0; i < tensors->count; i++) {
        copies[i] = tensors->copies[i];
        copies[i].dst += to;
    }
    const int result = stream_copy(stream, copies, tensors->count);
    if (!tensors->foreign) return result;
    int is_awaited = tensors->nbytes > LITTLE; /* or it is a slot or an item, and passed on */
    for (size_t i = 0; !is_awaited && i < tensors->count; i++) is_awaited = is_held(copies[i].src);
    const int kept = is_awaited ? retire_after(retirer, stream, tensors->keepers)
                                : retire_at_leisure(retirer, stream, tensors->keepers);
    return kept < 0 ? -1 : result;
}

void tensors_clear(Tensors *tensors) {
    RELEASE(tensors->body, tensors->keepers, tensors->source, tensors->route);
}
