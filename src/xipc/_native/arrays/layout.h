/* A Layout is a tuple: an array's dtype, shape and strides, and which bytes they reach. */
#pragma once

#include "binding.h"

enum { DTYPE, SHAPE, STRIDES, LOW, HIGH, NBYTES_OF, CONTIGUOUS, BACKWARDS };

PyObject *sizes_tuple(const int64_t *sizes, Py_ssize_t count);
int read_sizes(PyObject *tuple, Py_ssize_t count, int64_t *sizes); /* 0 with an exception set */
