/* The sender's view of its slots and its receivers: who holds what, and which slot is next.
 *
 * See core/ring.h. Nothing here releases the GIL unless it says so, so any thread may survey. */
#pragma once

#include "channel/ring.h"

/* A receiver. The fields from `present` on are as the last survey found them. */
typedef struct {
    PyObject_HEAD
    Timeline *done;
    PyObject *kept;
    Row *row;
    uint64_t number, first_seq;
    int bell;         /* an eventfd */
    int backlog;      /* with 0 it is to get every message, and so can hold the sender up */
    int inherited;    /* how many messages had been kept for it, as another's successor */
    double waited;    /* for how long it has held the sender up */
    char keeps_place; /* if it fails, what it has not taken is kept for a successor */
    char is_heir;     /* it has taken another's place */
    char ignored;     /* it was disconnected, or its lease has ended */
    char exited;      /* the second of those, so it has no claim on any slot */
    char present;
    char vacant;   /* it has failed, and its place is being kept */
    uint64_t next; /* the first message that it may yet take; until it joins, the one it wants */
    int count[RETURNED]; /* its slots in each phase. All those of one that has gone are KEEPS. */
    uint64_t oldest;     /* the first of its messages that are not kept */
    uint64_t seen;       /* `done`, from before its row was read */
} ReceiverRow;

enum { FREE_SLOT, SENT, OWN }; /* OWN: the sender's user keeps an alias of a reservation in it */

typedef struct {
    uint64_t seq;
    char state, form;
    char owed;  /* it is a message, or a transfer's last part: if nobody takes it, that is a loss */
    char heard; /* some receiver has taken its message */
    char declined; /* one that it was for has left of its own accord */
    char closing;  /* its segment is to be given back, so it is used last */
} PoolSlot;

typedef struct {
    Ring ring;
    PyObject *members; /* a tuple, which is replaced and never changed */
    PoolSlot *slot;
    uint64_t slot_bytes;    /* only slots of this size are filled */
    uint64_t largest;       /* message, since Python last reset it */
    uint64_t latest_bytes;  /* of the last message that a slot was sought for */
    char refit;             /* Python wants to choose `slot_bytes` again */
    char unmapped;          /* it has added slots, and a send is to wait until those are mapped */
    int total;              /* slots of that size */
    int busy, own;          /* slots of any size that are not free, and that are OWN */
    int needed;             /* the most that were needed at once, since Python last reset it */
    int latest_slot;        /* the last that was picked */
    int listeners, unheard; /* receivers that are present; slots kept for the next, if none is */
    char keeps_unheard, keeps_newest, requires_receiver, carries_transfers;
    uint64_t published;        /* slots, so a transfer counts once for each part */
    uint64_t sent, sent_bytes; /* messages and whole transfers */
    uint64_t unheard_from;     /* no receiver has taken this message, or any later one */
    uint64_t lost;             /* messages that nobody took, and whose slots have been reused */
    uint64_t unkept;           /* the same, while it was keeping none for the next receiver */
    uint64_t forsaken;         /* messages up to this one are kept for nobody who may skip them */
    uint64_t blamed;           /* the number of the receiver for which it is waiting, or 0 */
    double blamed_since;
    uint64_t transfer_from; /* the first number of the transfer under way, or 0 */
    /* For sender.c and reservation.c. */
    Stream *last_stream; /* the last that was given work */
    PyObject *last_plan; /* of the last reservation */
    uint64_t attempts;   /* messages begun, whether or not they were published */
    uint64_t pauses;     /* rises whenever a send has let other threads run for long */
    char cleared;        /* flow control has let the next message go, and is not asked again */
    char unpublished;    /* `last_stream` may write a slot that was not published */
} Sending;

extern PyTypeObject *receiver_row_type;

#define EACH_MEMBER(member, members)                                                               \
    for (Py_ssize_t i_ = 0;                                                                        \
         i_ < PyTuple_Size(members) && (member = (ReceiverRow *)PyTuple_GetItem(members, i_));     \
         i_++)

int is_present(const ReceiverRow *member);
int is_reader(const Sending *self, const ReceiverRow *member); /* it, or its successor */
void survey(Sending *self);      /* it frees the slots that nobody needs */
void count_slots(Sending *self); /* after a change of them, or of `slot_bytes` */
uint64_t bytes_in_use(const Sending *self, uint64_t from); /* by the messages from that one on */
/* Books the time that has been waited. From now on it is for that receiver, or with 0 for none. */
void blame(Sending *self, uint64_t number);
/* None if flow control lets a message go; else the blockers. */
PyObject *held_up(Sending *self);
/* A free slot's number, or the blockers. It may call Python for more slots. */
PyObject *free_slot(Sending *self);
/* None once every receiver has given that message's slot back; else the blockers. */
PyObject *await_return(Sending *self, int slot, uint64_t seq);
