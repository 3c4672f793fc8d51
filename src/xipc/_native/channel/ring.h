/* What both ends of a channel have, and do: knowing the slots, and making the arrays of one.
 *
 * An end is a Python class built on a type here. C calls its methods for what is rare: a change of
 * stream, a segment to add or to map, and the wording of errors. */
#pragma once

#include "arrays/making.h"
#include "core/ring.h"
#include "sync/timeline.h"
#include "sync/waiting.h"

/* A slot, as this process has mapped it. */
typedef struct {
    Lendable *memory; /* NULL if it has not */
    PyObject *kept;   /* what keeps `header` mapped */
    char *header;
    uint64_t offset, nbytes, segment;
} SlotPlace;

typedef struct {
    MessageMemory memory;
    Timeline *filled;
    PyObject *kept; /* what keeps the pages mapped */
    RingControl *control;
    SlotPlace *places;
    int extent;          /* no slot from here on has ever been mapped */
    int slots, max_held; /* the second is for receivers that may skip messages */
    unsigned born;
    char closed;
    SharedCell
        changes; /* this process's own; it rises when another thread may have let a step go on */
    /* The turn. Threads get it in the order in which they asked. */
    char turn_wanted; /* a task waits for it */
    uint64_t turn;    /* the thread that has it, or 0 */
    struct Waiter *waiters;
    /* Arrays that were made ahead, for the slot and layouts that are likely to come next. */
    struct {
        PyObject *arrays, *layouts, *maker;
        Holding *holding;
        int slot, inference;
    } ahead;
} Ring;

int ring_init(Ring *ring, PyObject *fields); /* a dict */
void ring_clear(Ring *ring);
int ring_check_fork(const Ring *ring);
int ring_check_slot(const Ring *ring, int slot);
void ring_note_change(Ring *ring);
PyObject *ring_await_change(Ring *ring); /* the blockers for that */

/* Maps the slots that `fields` describe, unless they are already, and gives the first and their
 * count. */
int ring_add_segment(Ring *ring, PyObject *fields, int *first, int *count);
void ring_drop_segment(Ring *ring, uint64_t segment);
int ring_next_slot(const Ring *ring, int slot); /* the next of its size, round and round */

Holding *ring_holding(Ring *ring, int slot, Stream *stream); /* it keeps nothing yet */
/* The arrays that were made ahead, with their holding, if they are the ones wanted; else NULL. */
PyObject *ring_take_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts,
                          Holding **holding);
int ring_make_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts, PyObject *offsets);

/* What a slot's holding keeps once it has outlived its message. It calls `ended` as it goes. */
typedef struct SlotClaim {
    PyObject_HEAD
    Ring *ring;
    int slot;
    void (*ended)(struct SlotClaim *);
} SlotClaim;

int ring_claim(Ring *ring, Holding *holding, int slot, void (*ended)(SlotClaim *));
