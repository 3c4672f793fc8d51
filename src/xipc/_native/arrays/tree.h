/* Taking nested containers apart into a skeleton and its leaves, and putting them together again.
 */
#pragma once

#include "binding.h"

PyObject *tree_flatten(PyObject *root); /* (skeleton, leaves) */
PyObject *tree_rebuild(PyObject *skeleton, PyObject *leaves);
