/* See claim.h. */
#include "sharing/claim.h"

PyObject *claim_new(PyObject *table_object, const Table *table, EntryKey key) {
    if (!table_offers(table, key)) Py_RETURN_NONE;
    ClaimObject *self = (ClaimObject *)PyType_GenericAlloc(claim_type, 0);
    if (!self) return NULL;
    self->table = Py_NewRef(table_object);
    self->claim = (Claim){.table = table, .key = key};
    self->born = forks;
    const int size = claim_take(&self->claim);
    if (size >= 0)
        self->grant = PyBytes_FromStringAndSize(table->shared->entries[key.index].grant, size);
    if (self->grant) return OBJECT(self);
    Py_DECREF(OBJECT(self));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

void claim_end(PyObject *object) {
    ClaimObject *self = (ClaimObject *)object;
    if (!atomic_load(&self->shared) && self->born == forks) claim_release(&self->claim);
}

static PyObject *py_commit(PyObject *self, PyObject *unused) {
    claim_commit(&((ClaimObject *)self)->claim);
    Py_RETURN_NONE;
}

static PyObject *py_end(PyObject *self, PyObject *unused) {
    claim_end(self);
    Py_RETURN_NONE;
}

static PyObject *py_id(PyObject *self, PyObject *unused) {
    const Claim *claim = &((ClaimObject *)self)->claim;
    const LeaseId id = {(uint16_t)claim->key.index, (uint8_t)claim->table->column, LEASE_MARK,
                        claim->key.tag};
    return PyBytes_FromStringAndSize((const char *)&id, sizeof id);
}

static void claim_dealloc(ClaimObject *self) {
    self->shared = 0;
    claim_end(OBJECT(self));
    RELEASE(self->grant, self->table);
    free_instance(OBJECT(self));
}

static PyMethodDef claim_methods[] = {
    {"commit", py_commit, METH_NOARGS, NULL},
    {"end", py_end, METH_NOARGS, NULL},
    {"id", py_id, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef claim_members[] = {FIELD(ClaimObject, grant, T_OBJECT_EX), {0}};

DEFINE_TYPE(claim, ClaimObject, .name = IN_EXT("Claim"), .dealloc = claim_dealloc,
            .methods = claim_methods, .members = claim_members);
