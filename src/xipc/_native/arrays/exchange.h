/* Exchange: making and reading PyTorch's tensors through its C exchange API, with no capsule. */
#pragma once

#include "arrays/dlpack.h"
#include "sync/stream.h"

extern PyTypeObject *exchange_type;

/* None if the framework cannot take that layout as it is. */
PyObject *exchange_make(PyObject *exchange, PyObject *owner, uint64_t ptr, Place place,
                        PyObject *layout);
int exchange_stream(PyObject *exchange, Place place, uint64_t *stream);
Stream *exchange_current(PyObject *exchange, PyObject *context, Place place);
/* The storage of a plain tensor that has memory at `place`; else NULL, maybe with an error. */
PyObject *exchange_read(PyObject *exchange, PyObject *tensor, Place place, uint64_t *ptr,
                        PyObject **layout);
/* (pointers, layouts, storages), or None unless all are plain, have memory, and are at `place`. */
PyObject *exchange_read_all(PyObject *exchange, PyObject *tensors, Place place);
int exchange_in_inference_mode(PyObject *exchange);
