/* The slots that a receiver holds, and giving them back. See core/ring.h.
 *
 * A message that ends with no array left has its stream write the slot's word, there and then. If
 * arrays are left, the last of them may go in a finaliser, which calls no driver. The slot is then
 * DUE, and the receiver's next call does it. In case none comes, dropping `tripwire` starts a
 * timer, which leaves what is due by then to the retirer. */
#pragma once

#include "arrays/header.h"
#include "channel/ring.h"

enum {
    VACANT,
    CLAIMED,  /* for a message that the user has not been given yet */
    IN_HAND,  /* the user has its message */
    OUTLIVED, /* the user has only its arrays */
    DUE,
    MARKING,  /* a thread is in the driver with it */
    RETIRING, /* it is left to the retirer */
    SLOT_STATES
};

typedef struct {
    int state;
    uint32_t lent; /* to this receiver, as far as it has asked */
    uint64_t seq, thread, task;
    double sent_at;
    double ready_since; /* when a CLAIMED one was first seen to be finished */
    Holding *due;
} Slot;

enum { IF_NEEDED, NEVER, ALWAYS }; /* when to copy */

typedef struct {
    Ring ring;
    Timeline *done; /* its value rises with each change of the row */
    Row *row;
    uint64_t row_ptr; /* for streams */
    Slot *slot;
    int slot_extent; /* no slot from here on has ever been claimed */
    int count[SLOT_STATES];
    uint64_t epoch, first_seq, next_seq, got, dropped;
    uint64_t stop_at;  /* unless it is 0, the channel ends here for this receiver */
    int backlog;       /* how many of the newest messages it wants; 0 for every one */
    int most_draining; /* with a backlog: no message comes while streams are at work on so many */
    int copies;
    int fleeting;       /* the slots do not outlive the sender */
    char paused;        /* a transfer timed out before its first bytes, and is to be resumed */
    PyObject *tripwire; /* NULL while the timer runs */
    Holding *part;      /* of the part of a transfer that is in hand */
    int part_slot;
    LastBody last;
    int last_slot; /* where the last message was, or -1 if it was copied */
} Receiving;

void set_slot_state(Receiving *self, int slot, int state);
int oldest_slot(const Receiving *self, int state); /* or -1 */
void return_slot(Receiving *self, int slot);       /* one on which no stream has work */
int return_due(Receiving *self);
void retire_due(Receiving *self); /* it calls no driver */
/* The slot's message has ended. Unless `in_a_call`, this calls no driver. */
int end_slot(Receiving *self, int slot, Holding *holding, int in_a_call);
