/* xipc.Message: one slot that the user holds. */
#pragma once

#include "channel/slots.h"

typedef struct {
    PyObject_HEAD
    Receiving *receiving;
    PyObject *data, *meta;
    uint64_t seq;
    int slot;
    char seen;
} Message;

extern PyTypeObject *message_type;
