/* A Layout is a tuple: an array's dtype, shape and strides, and which bytes they reach. */
#pragma once

#include "binding.h"

#define MAX_DIMENSIONS 64
#define MAX_NAME_CHARS 1024 /* of an array's name in a transfer */

enum { DTYPE, SHAPE, STRIDES, LOW, HIGH, NBYTES_OF, CONTIGUOUS, BACKWARDS };
/* Their names, from which Python's Layout is made. */
#define LAYOUT_FIELDS "dtype shape strides low high nbytes contiguous backwards"

PyObject *sizes_tuple(const int64_t *sizes, Py_ssize_t count);
int read_sizes(PyObject *tuple, Py_ssize_t count, int64_t *sizes); /* 0 with an exception set */
