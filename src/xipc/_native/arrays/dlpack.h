/* Making and reading DLPack's tensors, and the capsules that carry them. */
#pragma once

#include "binding.h"

#include <dlpack/dlpack.h>

typedef struct {
    int type, id;
} Place; /* a DLPack device */

int as_place(PyObject *pair, void *out); /* an "O&" converter */
/* It holds `owner` until its deleter is called. */
DLManagedTensorVersioned *managed_tensor(PyObject *owner, uint64_t ptr, Place place,
                                         PyObject *layout);
PyObject *capsule_of(int versioned, PyObject *owner, uint64_t ptr, Place place, PyObject *layout,
                     uint64_t flags);
PyObject *tensor_layout(const DLTensor *t);
PyObject *describe_tensor(const DLTensor *t, uint64_t flags); /* (ptr, device, layout, flags) */
static inline uint64_t tensor_address(const DLTensor *t) {
    return (uintptr_t)t->data + t->byte_offset;
}
