/* Taking nested containers apart into a skeleton and its leaves, and rebuilding them. */
#pragma once

#include "binding.h"

#define MAX_DEPTH 64
#define MAX_NODES (1 << 22)  /* containers, keys, plain values and arrays, all counted */
#define MAX_TEXT (250 << 20) /* the bytes of all its strings */

enum { LEAF, LIST, TUPLE, DICT, ORDERED, BIG_INT, COMPLEX, SCALAR, DTYPE_OF };
/* These never reach a peer. TEXT is for a class that arrives as a plain str. Python turns a
 * SPECIAL into a SCALAR or a DTYPE_OF, and an OTHER into a container; or else each is a leaf. */
enum { TEXT = DTYPE_OF + 1, SPECIAL, OTHER };

PyObject *tree_flatten(PyObject *root); /* (skeleton, leaves) */
PyObject *tree_rebuild(PyObject *skeleton, PyObject *leaves);
