/* The usual import: tensors in allocations that are mapped already, from an entry of the export
 * table.
 *
 * It gives None for anything else, having taken nothing, and the general import then does the work
 * or words the error. The tensors hold a BareLease in place of a Lease and its Storages. Python
 * makes those from it ("books" it) only if the memory is later looked up, to be copied or passed
 * on. */
#include "arrays/exchange.h"
#include "arrays/layout.h"
#include "arrays/tree.h"
#include "core/cell.h"
#include "core/list.h"
#include "sharing/claim.h"
#include "sharing/table.h"
#include "sync/deadline.h"
#include "sync/retirer.h"

/* Imports from one connection, which it keeps in use until its last BareLease has been retired. */
typedef struct {
    PyObject_HEAD
    PyObject *table, *context, *exchange, *retirer;
    PyObject *mappings; /* a dict of MappedRegions, by their regions' ids */
    Place place;
    unsigned born;
} Importer;

/* One of the exporter's allocations, as it is mapped here. */
typedef struct {
    PyObject_HEAD
    PyObject *region, *block;
    uint64_t address;
    long long nbytes;
    char on_host;
    char used; /* each import sets it, and Python clears it to find idle mappings */
} MappedRegion;

static PyObject *mapped_region_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    MappedRegion *self = (MappedRegion *)PyType_GenericAlloc(type, 0);
    PyObject *region, *block;
    if (!self ||
        !PyArg_ParseTupleAndKeywords(
            args, kwargs, "OOO&Lb", KEYWORDS("region", "block", "address", "nbytes", "on_host"),
            &region, &block, as_u64, &self->address, &self->nbytes, &self->on_host)) {
        Py_XDECREF(OBJECT(self));
        return NULL;
    }
    self->region = Py_NewRef(region);
    self->block = Py_NewRef(block);
    self->used = 1;
    return OBJECT(self);
}

static void mapped_region_dealloc(MappedRegion *self) {
    RELEASE(self->region, self->block);
    free_instance(OBJECT(self));
}

static PyMemberDef mapped_region_members[] = {
    FIELD(MappedRegion, address, T_ULONGLONG),
    FIELD(MappedRegion, on_host, T_BOOL),
    {"used", T_BOOL, offsetof(MappedRegion, used), 0, NULL},
    {0},
};

DEFINE_TYPE(mapped_region, MappedRegion, .name = IN_EXT("MappedRegion"), .new = mapped_region_new,
            .dealloc = mapped_region_dealloc, .members = mapped_region_members);

typedef struct BareLease {
    PyObject_HEAD
    struct BareLease *next, **link; /* link is NULL once it is booked */
    Importer *importer;
    ClaimObject *claim;
    PyObject *kept; /* a list: the importer, the claim, the blocks, and what booking made */
    Stream *stream; /* NULL for host memory */
} BareLease;

extern PyTypeObject *bare_lease_type;
static BareLease *unbooked;

static void bare_lease_dealloc(BareLease *self) {
    LINK_OUT(self);
    if (self->kept && self->importer->born == forks)
        retire_claim(self->importer->retirer, self->stream, self->kept, OBJECT(self->claim));
    RELEASE(self->kept, self->claim, self->stream, self->importer);
    free_instance(OBJECT(self));
}

DEFINE_TYPE(bare_lease, BareLease, .name = IN_EXT("BareLease"), .dealloc = bare_lease_dealloc);

/* Books every BareLease. Python makes one such call at a time. A BareLease stays listed until it is
 * booked, so that no other thread finds the list empty before the storages exist. */
static PyObject *book_imports(PyObject *module, PyObject *unused) {
    while (unbooked) {
        BareLease *lease = (BareLease *)Py_NewRef(OBJECT(unbooked));
        PyObject *made = NULL;
        int result = 0;
        if (lease->importer->born == forks) {
            lease->claim->shared = 1;
            made = ASK(lease->importer, "book", "OO", lease->claim,
                       lease->stream ? OBJECT(lease->stream) : Py_None);
            result = made ? PyList_Append(lease->kept, made) : -1;
        }
        if (!result) LINK_OUT(lease);
        RELEASE(made, lease);
        if (result < 0) return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *any_unbooked(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(unbooked != NULL);
}

/* The fields of a decoded message, in order. NULL, with no error, unless it is of that class. */
static PyObject *fields_of(PyObject *message, PyObject *cls) {
    return OBJECT(Py_TYPE(message)) == cls
               ? PyObject_CallFunctionObjArgs(linked.astuple, message, NULL)
               : NULL;
}

static long long number(PyObject *tuple, Py_ssize_t index) {
    return PyLong_AsLongLong(PyTuple_GetItem(tuple, index));
}

/* A region's mapping, which `lease` then keeps. NULL if there is none. The grant must describe
 * the region exactly as when it was mapped. Booking checks that too, but too late to refuse. */
static MappedRegion *mapping_of(BareLease *lease, PyObject *region) {
    enum { ID };
    PyObject *fields = fields_of(region, linked.region);
    PyObject *found =
        fields ? PyDict_GetItem(lease->importer->mappings, PyTuple_GetItem(fields, ID)) : NULL;
    MappedRegion *mapping =
        found && expect_type(found, mapped_region_type) ? (MappedRegion *)Py_NewRef(found) : NULL;
    if (mapping && (PyObject_RichCompareBool(region, mapping->region, Py_EQ) < 1 ||
                    PyList_Append(lease->kept, mapping->block) < 0))
        Py_CLEAR(mapping);
    if (mapping) mapping->used = 1;
    Py_XDECREF(fields);
    return mapping;
}

/* 1 if the exporter's work has finished, 0 if not, and -1 if that cannot be seen from here. */
static int is_reached(BareLease *lease, PyObject *fence) {
    enum { PAGE, OFFSET, VALUE };
    PyObject *fields = PyObject_CallFunctionObjArgs(linked.astuple, fence, NULL);
    MappedRegion *page = fields ? mapping_of(lease, PyTuple_GetItem(fields, PAGE)) : NULL;
    int reached = -1;
    if (page && page->on_host) {
        const long long offset = number(fields, OFFSET), size = sizeof(SharedCell);
        if (offset > 0 && offset <= page->nbytes - size && offset % size == 0) {
            SharedCell *shared = (SharedCell *)(uintptr_t)(page->address + (uint64_t)offset);
            const Cell cell = {.shared = shared, .word = &shared->value};
            reached = cell_value(&cell) >= (uint64_t)number(fields, VALUE);
        }
    }
    RELEASE(fields, page);
    return reached;
}

static PyObject *tensor_of(BareLease *lease, PyObject *leaf, PyObject *mappings,
                           PyObject *layouts) {
    enum { REGION, OFFSET, LAYOUT };
    Importer *self = lease->importer;
    PyObject *fields = fields_of(leaf, linked.array_leaf), *tensor = NULL;
    const MappedRegion *mapping =
        fields ? (MappedRegion *)PyList_GetItem(mappings, number(fields, REGION)) : NULL;
    PyObject *layout = mapping ? PyList_GetItem(layouts, number(fields, LAYOUT)) : NULL;
    if (layout) {
        const long long offset = number(fields, OFFSET);
        if (!mapping->on_host && !lease->stream)
            lease->stream = exchange_current(self->exchange, self->context, self->place);
        if ((mapping->on_host || lease->stream) && number(layout, LOW) >= -offset &&
            number(layout, HIGH) <= mapping->nbytes - offset)
            tensor =
                exchange_make(self->exchange, OBJECT(lease), mapping->address + (uint64_t)offset,
                              mapping->on_host ? (Place){kDLCPU, 0} : self->place, layout);
    }
    Py_XDECREF(fields);
    if (tensor == Py_None) Py_CLEAR(tensor);
    return tensor;
}

static PyObject *layout_from(PyObject *row) {
    PyObject *fields = PyObject_CallFunctionObjArgs(linked.astuple, row, NULL);
    PyObject *layout = fields ? PyObject_CallObject(linked.layout_of, fields) : NULL;
    Py_XDECREF(fields);
    return layout;
}

/* Replaces each `item` of a list with `made`, and clears `ok` at the first failure. */
#define CONVERT(list, ok, made)                                                                    \
    for (Py_ssize_t i = 0; (ok) && i < PyList_Size(list); i++) {                                   \
        PyObject *item = PyList_GetItem(list, i), *converted = (made);                             \
        (ok) = converted && !PyList_SetItem(list, i, converted);                                   \
    }

/* NULL, with or without an error, if it is not the usual import. */
static PyObject *rebuild(BareLease *lease) {
    PyObject *grant = PyObject_CallFunctionObjArgs(linked.decode_entry, lease->claim->grant, NULL),
             *root = NULL;
    PyObject *parts = grant ? PyObject_CallFunctionObjArgs(linked.astuple, grant, NULL) : NULL;
    PyObject *manifest =
        parts ? PyObject_CallFunctionObjArgs(linked.astuple, PyTuple_GetItem(parts, 0), NULL)
              : NULL;
    PyObject *regions, *lenders, *layouts, *leaves, *skeleton, *ties;
    int ok = manifest &&
             PyArg_UnpackTuple(manifest, "", 6, 6, &regions, &lenders, &layouts, &leaves, &skeleton,
                               &ties) &&
             PyList_Size(leaves) && !PyList_Size(lenders);
    if (ok) {
        PyObject *fences = PyTuple_GetItem(parts, 1);
        for (Py_ssize_t i = 0; ok && i < PyList_Size(fences); i++)
            ok = is_reached(lease, PyList_GetItem(fences, i)) > 0;
        CONVERT(regions, ok, OBJECT(mapping_of(lease, item)))
        CONVERT(layouts, ok, layout_from(item))
        CONVERT(leaves, ok, tensor_of(lease, item, regions, layouts))
    }
    if (ok && PyList_Size(ties))
        ok = !CALL(lease->importer, "tie", "OOOO", lease, lease->claim->grant, regions, leaves);
    if (ok) root = tree_rebuild(skeleton, leaves);
    RELEASE(grant, parts, manifest);
    return root;
}

static PyObject *import_claimed(Importer *self, PyObject *claim) {
    BareLease *lease = (BareLease *)PyType_GenericAlloc(bare_lease_type, 0);
    if (!lease) return NULL;
    lease->importer = (Importer *)Py_NewRef(OBJECT(self));
    lease->claim = (ClaimObject *)Py_NewRef(claim);
    PyObject *root = (lease->kept = Py_BuildValue("[OO]", self, claim)) ? rebuild(lease) : NULL;
    if (root) {
        claim_commit(&lease->claim->claim);
        LINK_IN(&unbooked, lease);
    } else {
        claim_end(claim); /* at once, for the general import to claim it again */
        Py_CLEAR(lease->kept);
    }
    Py_DECREF(OBJECT(lease));
    return root;
}

/* (secret, timeout). Nothing here waits, but a wrong timeout is refused as by any import. */
static PyObject *py_import(Importer *self, PyObject *const *args, Py_ssize_t count) {
    Deadline unused;
    if (!expect_arguments(count, 2) || deadline_from(args[1], &unused) < 0) return NULL;
    if (self->born != forks) Py_RETURN_NONE;
    retirer_dispose(self->retirer);
    PyObject *claim = table_claim(self->table, args[0]);
    PyObject *root = claim && claim != Py_None ? import_claimed(self, claim) : NULL;
    Py_XDECREF(claim);
    return root ? root : none_unless_interrupted();
}

static int importer_init(Importer *self, PyObject *args, PyObject *kwargs) {
    PyObject *table, *context, *exchange, *retirer, *mappings;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "O!OO&O!O!O!",
            KEYWORDS("table", "context", "device", "exchange", "retirer", "mappings"), table_type,
            &table, &context, as_place, &self->place, exchange_type, &exchange, retirer_type,
            &retirer, &PyDict_Type, &mappings))
        return -1;
    self->table = Py_NewRef(table);
    self->context = Py_NewRef(context);
    self->exchange = Py_NewRef(exchange);
    self->retirer = Py_NewRef(retirer);
    self->mappings = Py_NewRef(mappings);
    self->born = forks;
    return 0;
}

static void importer_dealloc(Importer *self) {
    RELEASE(self->table, self->context, self->exchange, self->retirer, self->mappings);
    free_instance(OBJECT(self));
}

static PyMethodDef importer_methods[] = {{"import_", FAST(py_import), NULL}, {0}};

DEFINE_TYPE(importer, Importer, .name = IN_EXT("Importer"), .init = importer_init,
            .dealloc = importer_dealloc, .methods = importer_methods);

PyMethodDef import_functions[] = {
    {"book_imports", book_imports, METH_NOARGS, NULL},
    {"any_unbooked", any_unbooked, METH_NOARGS, NULL},
    {0},
};
