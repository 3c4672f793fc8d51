/* xipc.Message: a message that the user holds. */
#pragma once

#include "channel/slots.h"

typedef struct {
    PyObject_HEAD
    Receiving *receiving; /* these two are NULL once it has ended */
    Holding *holding;     /* the slot's, even if `data` is a copy */
    PyObject *data, *meta;
    uint64_t seq, epoch;
    double time;
    int slot;
    char seen;
} Message;

extern PyTypeObject *message_type;

/* Undoes a receive, of whose message the user has seen nothing. It calls no driver. */
void message_put_back(Message *message);
