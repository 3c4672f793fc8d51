/* The usual export: plain tensors that each lie in one shareable allocation of their framework's.
 *
 * Python is asked once for each allocation. An export that fits the table is entered there with a
 * bare record, which the registry turns into one of its own only if someone asks about it. */
#include "arrays/exchange.h"
#include "arrays/layout.h"
#include "sharing/anchor.h"
#include "sharing/table.h"

#define MOST_TABLE_LEAVES 64 /* more than would fit an entry */

typedef struct {
    PyObject_HEAD
    PyObject *context, *exchange;
    PyObject *known; /* by the driver's identity: (start, end, offered) */
    PyObject
        *locate; /* for an identity that is not there: (identity, ptr) gives the same, or None */
    PyObject *fences; /* given a busy stream, returns (its fences, their rows) */
    Place place;
} Exporter;

typedef struct {
    PyObject *offered, *rows, *row_of, *layouts, *layout_of, *leaves;
} Manifest;

/* The position of `key` in a list, to which `item` is appended if `key` is new. A new reference. */
static PyObject *position(PyObject *positions, PyObject *key, PyObject *list, PyObject *item) {
    PyObject *known = PyDict_GetItem(positions, key);
    if (known) return Py_NewRef(known);
    PyObject *next = item ? PyLong_FromSsize_t(PyList_Size(list)) : NULL;
    if (next && (PyList_Append(list, item) < 0 || PyDict_SetItem(positions, key, next) < 0))
        Py_CLEAR(next);
    return next;
}

/* 1 if the tensor has a leaf now, and 0 if it needs the general path. */
static int add_leaf(Exporter *self, Manifest *manifest, PyObject *identity, PyObject *pointer,
                    PyObject *layout) {
    PyObject *located = Py_XNewRef(PyDict_GetItem(self->known, identity)), *offered;
    if (!located &&
        !(located = PyObject_CallFunctionObjArgs(self->locate, identity, pointer, NULL)))
        return -1;
    long long start, end, ptr = PyLong_AsLongLong(pointer);
    long long low = PyLong_AsLongLong(PyTuple_GetItem(layout, LOW)),
              high = PyLong_AsLongLong(PyTuple_GetItem(layout, HIGH));
    int result = located == Py_None                                                         ? 0
                 : PyArg_ParseTuple(located, "LLO!", &start, &end, &PyTuple_Type, &offered) ? 1
                                                                                            : -1;
    if (result > 0 && (low == high || low < start - ptr || high > end - ptr)) result = 0;
    if (result > 0) {
        const Py_ssize_t rows = PyList_Size(manifest->rows);
        PyObject *fields = PyTuple_GetSlice(layout, DTYPE, STRIDES + 1);
        PyObject *row =
            position(manifest->row_of, identity, manifest->rows, PyTuple_GetItem(offered, 1));
        PyObject *number =
            row && fields ? position(manifest->layout_of, fields, manifest->layouts, fields) : NULL;
        PyObject *leaf = number ? Py_BuildValue("iOLO", 0, row, ptr - start, number) : NULL;
        if (!leaf || PyList_Append(manifest->leaves, leaf) < 0 ||
            (PyList_Size(manifest->rows) > rows && PyList_Append(manifest->offered, offered) < 0))
            result = -1;
        RELEASE(fields, row, number, leaf);
    }
    Py_DECREF(located);
    return result;
}

/* The manifest's ties: which tensors share a storage. Python is asked only if two do, or if there
 * are too many to compare in pairs. */
static PyObject *ties_among(PyObject *keepers) {
    const Py_ssize_t count = PyList_Size(keepers);
    int maybe = count > MOST_TABLE_LEAVES;
    for (Py_ssize_t i = 1; !maybe && i < count; i++)
        for (Py_ssize_t j = 0; j < i; j++)
            maybe |= PyList_GetItem(keepers, i) == PyList_GetItem(keepers, j);
    return maybe ? PyObject_CallFunctionObjArgs(linked.ties_by_keeper, keepers, NULL)
                 : PyTuple_New(0);
}

/* (the manifest, the allocations, the anchors of the tensors' storages, their stream), or None. */
static PyObject *describe(Exporter *self, PyObject *skeleton, PyObject *tensors) {
    PyObject *found = exchange_read_all(self->exchange, tensors, self->place), *ptrs, *layouts,
             *keepers;
    if (!found || found == Py_None) return found;
    PyArg_UnpackTuple(found, "", 3, 3, &ptrs, &layouts, &keepers);
    Stream *stream = exchange_current(self->exchange, self->context, self->place);
    PyObject *identities = stream ? driver_identities(stream->calls, ptrs) : NULL,
             *described = NULL;
    Manifest m = {PyList_New(0), PyList_New(0), PyDict_New(),
                  PyList_New(0), PyDict_New(),  PyList_New(0)};
    int result =
        identities && m.offered && m.rows && m.row_of && m.layouts && m.layout_of && m.leaves ? 1
                                                                                              : -1;
    for (Py_ssize_t i = 0; result > 0 && i < PyList_Size(ptrs); i++)
        result = add_leaf(self, &m, PyList_GetItem(identities, i), PyList_GetItem(ptrs, i),
                          PyList_GetItem(layouts, i));
    for (Py_ssize_t i = 0; result > 0 && i < PyList_Size(keepers); i++) {
        PyObject *anchor = anchor_of(PyList_GetItem(keepers, i));
        if (!anchor || PyList_SetItem(keepers, i, anchor) < 0) result = -1;
    }
    PyObject *ties = result > 0 ? ties_among(keepers) : NULL;
    PyObject *manifest =
        ties ? Py_BuildValue("O()OOOO", m.rows, m.layouts, m.leaves, skeleton, ties) : NULL;
    if (manifest) described = PyTuple_Pack(4, manifest, m.offered, keepers, stream);
    RELEASE(ties, manifest);
    RELEASE(found, stream, identities, m.offered, m.rows, m.row_of, m.layouts, m.layout_of,
            m.leaves);
    return result ? described : Py_NewRef(Py_None);
}

static PyObject *py_describe(Exporter *self, PyObject *const *args, Py_ssize_t count) {
    return expect_arguments(count, 2) ? describe(self, args[0], args[1]) : NULL;
}

static PyObject *enter(Exporter *self, PyObject *table, PyObject *described, PyObject *owner,
                       PyObject *once, PyObject *secrets) {
    PyObject *manifest, *offered, *keepers, *stream, *secret = NULL;
    PyArg_UnpackTuple(described, "", 4, 4, &manifest, &offered, &keepers, &stream);
    const int state = stream_state((Stream *)stream);
    if (state < 0) return NULL;
    PyObject *fences = state == IS_IDLE ? Py_BuildValue("()()")
                                        : PyObject_CallFunctionObjArgs(self->fences, stream, NULL);
    PyObject *rows = fences ? PyTuple_GetItem(fences, 1) : NULL;
    PyObject *grant = rows ? PyObject_CallFunction(linked.encode, "((sOO()OO))", "grant", manifest,
                                                   rows, Py_None, Py_False)
                           : NULL;
    PyObject *record =
        grant ? PyTuple_Pack(6, owner, once, grant, offered, keepers, PyTuple_GetItem(fences, 0))
              : NULL;
    if (record) secret = table_enter(table, record, grant, once == Py_True, 0, 0, secrets);
    RELEASE(fences, grant, record);
    return secret;
}

/* (table, make_handle, owner, skeleton, leaves, once, secrets) gives `make_handle(secret)`, or None
 * if the export needs the registry. */
static PyObject *py_export(Exporter *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_arguments(count, 7) || !expect_type(args[0], table_type)) return NULL;
    if (PyList_Size(args[4]) > MOST_TABLE_LEAVES) Py_RETURN_NONE;
    PyObject *result = describe(self, args[3], args[4]);
    if (result && result != Py_None)
        REPLACE(result, enter(self, args[0], result, args[2], args[5], args[6]));
    if (result && result != Py_None)
        REPLACE(result, PyObject_CallFunctionObjArgs(args[1], result, NULL));
    return result;
}

static PyObject *exporter_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *context, *exchange, *known, *locate, *fences;
    Place place;
    if (!PyArg_ParseTuple(args, "O(ii)O!O!OO", &context, &place.type, &place.id, exchange_type,
                          &exchange, &PyDict_Type, &known, &locate, &fences))
        return NULL;
    Exporter *self = (Exporter *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->context = Py_NewRef(context);
    self->exchange = Py_NewRef(exchange);
    self->place = place;
    self->known = Py_NewRef(known);
    self->locate = Py_NewRef(locate);
    self->fences = Py_NewRef(fences);
    return OBJECT(self);
}

static void exporter_dealloc(Exporter *self) {
    RELEASE(self->context, self->exchange, self->known, self->locate, self->fences);
    free_instance(OBJECT(self));
}

static PyMethodDef exporter_methods[] = {
    {"describe", FAST(py_describe), NULL},
    {"export", FAST(py_export), NULL},
    {0},
};

DEFINE_TYPE(exporter, Exporter, .name = IN_EXT("Exporter"), .new = exporter_new,
            .dealloc = exporter_dealloc, .methods = exporter_methods);
