/* Claim: a lease that an importer took in the export table. It ends at the latest when dropped. */
#pragma once

#include "binding.h"
#include "core/table.h"

typedef struct {
    PyObject_HEAD
    PyObject *table, *grant;
    Claim claim;
    unsigned born;
    _Atomic int shared; /* Python has booked it, so only its last reference ends it */
} ClaimObject;

extern PyTypeObject *claim_type;

/* None if the entry cannot be claimed. The import then asks over the socket. */
PyObject *claim_new(PyObject *table_object, const Table *table, EntryKey key);
void claim_end(PyObject *claim); /* needs no GIL */
