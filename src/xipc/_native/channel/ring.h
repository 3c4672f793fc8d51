/* What both ends of a channel have, and do: changing streams, and making what a slot holds.
 *
 * An end is a Python class built on a type here. C calls its methods for what is rare: a change of
 * stream, a framework without the exchange API, and the wording of errors. */
#pragma once

#include "arrays/message_memory.h"
#include "core/ring.h"
#include "sync/timeline.h"

typedef struct {
    MessageMemory memory;
    Timeline *filled;
    PyObject *kept; /* what keeps the pages mapped */
    _Atomic uint64_t *control;
    uint64_t slot_bytes, stride;
    int slots, max_held; /* `max_held` is 0 under `block` */
    unsigned born;
    char closed;
    /* The turn. Threads get it in the order in which they asked. */
    char turn_wanted; /* a task waits for it, and is woken by interrupting `filled` */
    uint64_t turn;    /* the thread that has it, or 0 */
    struct Waiter *waiters;
    Stream *last_stream; /* the last that was given work */
    /* Tensors that were made ahead, for the slot and layouts that are likely to come next. */
    struct {
        PyObject *tensors, *layouts;
        int slot, inference;
    } ahead;
} Ring;

int ring_init(Ring *ring, PyObject *fields); /* a dict */
void ring_clear(Ring *ring);
int ring_check_fork(const Ring *ring);
int ring_check_slot(const Ring *ring, int slot);
int ring_switch(Ring *ring, Stream *stream, int pending, const Deadline *deadline);
/* The arrays at `offsets` in a slot, as a list. `use` gets their SlotUse, if they need one. */
PyObject *ring_arrays(Ring *ring, int slot, const Route *route, PyObject *layouts,
                      PyObject *offsets, const Deadline *deadline, PyObject **use);
void ring_make_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts,
                     PyObject *offsets);
