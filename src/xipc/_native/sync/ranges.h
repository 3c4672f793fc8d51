/* Named ranges in the traces of torch.profiler. With no profiler, one costs a look into a dict.
 *
 * While there is one, both calls run Python. Neither raises, or disturbs an exception that is set.
 */
#pragma once

#include "binding.h"

PyObject *range_open(const char *name); /* NULL if nobody is profiling */
void range_close(PyObject *range);      /* it takes over the reference, which may be NULL */
