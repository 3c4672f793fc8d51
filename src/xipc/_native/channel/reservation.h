/* A slot that the user fills in a `with` block.
 *
 * The block's array is taken back at its end. If the user has kept an alias of it, the alias keeps
 * the slot, and a copy is sent. */
#pragma once

#include "channel/sending.h"

PyObject *py_reserve(Sending *self, PyObject *const *args, Py_ssize_t count);
