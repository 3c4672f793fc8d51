/* See making.h. */
#include "arrays/making.h"
#include "arrays/exchange.h"

/* One array in a holding, as `from_dlpack` takes it. Whoever is given it works in the holding's
 * stream, so it orders no stream. */
typedef struct {
    PyObject_HEAD
    PyObject *token, *layout;
    const Lendable *memory; /* the token keeps it */
    uint64_t offset;
    char is_settled; /* no stream has anything left to write, and the bytes are its user's to write
                      */
} Piece;

static PyObject *piece_dlpack(Piece *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *names) {
    int versioned = 0;
    for (Py_ssize_t i = 0; names && i < PyTuple_Size(names); i++)
        if (args[count + i] != Py_None &&
            !PyUnicode_CompareWithASCIIString(PyTuple_GetItem(names, i), "max_version"))
            versioned = 1;
    return capsule_of(versioned, self->token, self->memory->tensor_ptr + self->offset,
                      self->memory->place, self->layout,
                      self->memory->readonly ? DLPACK_FLAG_BITMASK_READ_ONLY : 0);
}

static PyObject *piece_device(PyObject *self, PyObject *unused) {
    const Place place = ((Piece *)self)->memory->place;
    return Py_BuildValue("ii", place.type, place.id);
}

static void piece_dealloc(Piece *self) {
    RELEASE(self->token, self->layout);
    free_instance(OBJECT(self));
}

static PyMethodDef piece_methods[] = {
    {"__dlpack__", FAST(piece_dlpack) | METH_KEYWORDS, NULL},
    {"__dlpack_device__", piece_device, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef piece_members[] = {
    FIELD(Piece, layout, T_OBJECT_EX), FIELD(Piece, is_settled, T_BOOL), {0}};

DEFINE_TYPE(piece, Piece, .name = IN_EXT("Piece"), .dealloc = piece_dealloc,
            .methods = piece_methods, .members = piece_members);

/* The CPU reads host memory at once, and a stream may still be writing it. */
static int must_wait(const Route *route, const Lendable *memory) {
    return route->maker != Py_None && memory->on_host && !route->stream->is_inline;
}

int can_make_ahead(const Route *route, const Lendable *memory) {
    return !must_wait(route, memory) &&
           (route->maker == Py_None || route->exchange != Py_None || route->from_dlpack != Py_None);
}

/* None if the framework does not take it so. */
static PyObject *make_directly(const Route *route, PyObject *token, const Holding *holding,
                               uint64_t offset, PyObject *layout) {
    const Lendable *memory = holding->memory;
    if (must_wait(route, memory)) Py_RETURN_NONE;
    if (route->exchange != Py_None)
        return exchange_make(route->exchange, token, memory->tensor_ptr + offset, memory->place,
                             layout);
    if (route->from_dlpack == Py_None) Py_RETURN_NONE;
    Piece *piece = (Piece *)PyType_GenericAlloc(piece_type, 0);
    if (!piece) return NULL;
    piece->token = Py_NewRef(token);
    piece->layout = Py_NewRef(layout);
    piece->memory = memory;
    piece->offset = offset;
    piece->is_settled = !holding->in_order && !holding->reserved && !memory->readonly;
    PyObject *array = PyObject_CallFunctionObjArgs(route->from_dlpack, piece, NULL);
    Py_DECREF(OBJECT(piece));
    return array ? array : none_unless_interrupted();
}

static PyObject *make_one(Holding *holding, const Route *route, PyObject *token, PyObject *offset,
                          PyObject *layout) {
    uint64_t within;
    if (!offset || !layout || !as_u64(offset, &within)) return NULL;
    PyObject *array = make_directly(route, token, holding, holding->offset + within, layout);
    if (array == Py_None)
        REPLACE(array, PyObject_CallFunctionObjArgs(linked.held_array, holding, route->maker,
                                                    offset, layout, NULL));
    return array;
}

PyObject *make_arrays(Holding *holding, const Route *route, PyObject *layouts, PyObject *offsets,
                      const Deadline *deadline) {
    /* The framework would wait too, but with no time-out. */
    if (must_wait(route, holding->memory) &&
        CALL(holding->stream, "synchronize", "N", deadline_object(deadline)) < 0)
        return NULL;
    const Py_ssize_t count = PyTuple_Size(layouts);
    PyObject *token = count < 0 ? NULL : holding_token(holding);
    PyObject *arrays = token ? PyList_New(count) : NULL;
    for (Py_ssize_t i = 0; arrays && i < count; i++) {
        PyObject *array = make_one(holding, route, token, PyTuple_GetItem(offsets, i),
                                   PyTuple_GetItem(layouts, i));
        if (!array || PyList_SetItem(arrays, i, array) < 0) Py_CLEAR(arrays);
    }
    Py_XDECREF(token);
    return arrays;
}

/* (holding, route, layouts, offsets, timeout) */
static PyObject *py_make_arrays(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (!expect_arguments(count, 5) || !expect_type(args[0], holding_type) ||
        !expect_type(args[1], route_type))
        return NULL;
    Holding *holding = (Holding *)args[0];
    const Route *route = (Route *)args[1];
    Deadline deadline; /* reading it costs as much as making a tensor does */
    if (must_wait(route, holding->memory) && deadline_from(args[4], &deadline) < 0) return NULL;
    return make_arrays(holding, route, args[2], args[3], &deadline);
}

PyMethodDef making_functions[] = {{"make_arrays", FAST(py_make_arrays), NULL}, {0}};
