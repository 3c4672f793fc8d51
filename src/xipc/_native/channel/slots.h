/* The slots that a receiver holds, and letting go of them.
 *
 * A release needs no turn. It marks its slot as due, and one thread at a time submits the tickets
 * of all that are due. A slot that an error leaves due goes with the next call. */
#pragma once

#include "arrays/header.h"
#include "channel/ring.h"

enum { FREE, TAKEN, DUE, RETURNED }; /* RETURNED: taken, and not given to the user yet */

typedef struct {
    int state, form;
    uint64_t seq, thread, task;
    Stream *stream;
    PyObject *use;                /* a SlotUse, which lists its arrays' other streams */
    PyObject *tensors, *exchange; /* PyTorch's, if it was asked for */
} Slot;

typedef struct {
    Ring ring;
    Timeline *done;
    _Atomic uint64_t *row;
    Slot *slot;
    uint64_t next_seq, dropped, tickets;
    int count[RETURNED + 1]; /* slots in each state */
    uint64_t releasing;      /* the thread that is submitting tickets, or 0 */
    char holds_parts;        /* some slot of a transfer may be held */
    char paused;             /* a transfer timed out before its first bytes, and is to be resumed */
    LastBody last;
    int last_slot; /* where the last message was */
} Receiving;

void set_slot_state(Receiving *self, int slot, int state);
int slots_held(const Receiving *self);
int oldest_slot(const Receiving *self, int state); /* or -1 */
void free_slot(Receiving *self, int slot);
int release_due(Receiving *self, int first);
int release_slot(Receiving *self, int slot, uint64_t seq);
void put_back_slot(Receiving *self, int slot, uint64_t seq);
