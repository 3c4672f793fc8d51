/* Table: the export table of core/table.h, with the exporter's record of each entry. */
#pragma once

#include "binding.h"

extern PyTypeObject *table_type;

/* Opens an entry, and gives its secret. None if there is no room. The secret is also appended to
 * the list `secrets`, if there is one, where a caller that is interrupted still finds it. */
PyObject *table_enter(PyObject *table, PyObject *record, PyObject *grant, int once, uint64_t name,
                      double expires, PyObject *secrets);
PyObject *table_claim(PyObject *table, PyObject *secret); /* a Claim, or None */
