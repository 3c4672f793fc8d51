/* What the ends of a channel share: its control pages, its slots' headers, and its receivers' rows.
 *
 * A channel is a pool of slots. They lie in segments, which the sender adds and gives back, and
 * each segment has a size of slot of its own. `order` says which slot has which message.
 *
 * The sender fills a slot, has its stream raise `filled` to the message's number, and promises that
 * number. A receiver takes the message once the stream has got there. It then says in its own word
 * for the slot what has become of it:
 *
 *   HAS -> KEEPS ------------------> DRAINS ----------------> RETURNED
 *          the message has ended     so has its last array    and its stream's work
 *
 * Any step may be left out. The last may be a stream's write, and the others are the host's. The
 * sender waits only for a receiver that is to get every message, and has `slots` of them unread,
 * taken or draining. For any other slot that is in use, it takes another. No stream ever waits for
 * another process.
 *
 * A receiver need not take every message, and each chooses by itself, so that each may have a
 * policy of its own. To reuse a slot, the sender zeroes its number and then reads the rows. To take
 * one, a receiver writes its word and then reads the number. So they never both get it. */
#pragma once

#include "core/cell.h"
#include "core/header.h"

#define HEADER_BYTES (256 * 1024) /* of each slot's header */
#define HEADER_ROOM (HEADER_BYTES - sizeof(Head))
#define MAX_SLOTS 1024  /* in rotation */
#define POOL_SLOTS 2048 /* with those that are kept */
#define MOST_BACKLOG 256
#define HANDLE_ROOM 512
#define HELD POISON       /* a subscriber's ticket for a snapshot in use, which is never reached */
#define LEFT (POISON - 1) /* what a receiver or a subscriber promises when it closes */

enum { MESSAGE = 1, BEGIN, PART }; /* the forms of a slot */
enum { UNLENT, TO_ONE, TO_MANY };  /* how it is lent: TO_ONE is writable, and for nobody else */

typedef struct {
    _Atomic uint64_t seq;     /* of the message in it; 0 once that cannot be taken any more */
    _Atomic uint64_t segment; /* its generation * POOL_SLOTS + its first slot; 0 if there is none */
    _Atomic uint32_t form, lent;
    _Atomic double time; /* when it was sent */
} SlotWords;

typedef struct {
    _Atomic uint64_t end;        /* the number after the last, once the sender has closed */
    _Atomic uint64_t aborted;    /* the last number of a transfer that was given up */
    _Atomic uint64_t generation; /* rises whenever a segment comes or goes */
    _Atomic uint64_t starved;    /* the sender lacks the memory for another slot */
    uint8_t reserved[32];
    _Atomic uint16_t order[POOL_SLOTS]; /* the slot, by a message's number modulo their count */
    SlotWords slots[POOL_SLOTS];
    char handles[POOL_SLOTS][HANDLE_ROOM]; /* of each segment's export, at its first slot */
} RingControl;

/* A receiver's word for a slot is USE(the message's number, one of these). */
enum { UNREAD, HAS, KEEPS, DRAINS, RETURNED };
#define USE(seq, phase) (RETURNED * (uint64_t)(seq) + (phase))
#define ROW_READY 0 /* the first word of a receiver's or a subscriber's row */

typedef struct {
    _Atomic uint64_t ready;   /* 0 until it has joined, and then its answer to the latest loan */
    _Atomic uint64_t armed;   /* it wants its bell rung */
    _Atomic uint64_t mapped;  /* the generation whose segments it has mapped */
    _Atomic uint64_t left_at; /* the number after those that it has declined, by leaving */
    _Atomic uint64_t retired; /* it is to have no successor */
    uint8_t reserved[24];
    /* These change with each message, so they have a cache line that a send need not read. */
    _Atomic uint64_t next; /* it has taken or skipped every message before this one */
    _Atomic uint64_t got, dropped;
    _Atomic double age; /* of the last that it got, at that moment */
    uint8_t padding[32];
    _Atomic uint64_t uses[POOL_SLOTS];
} Row;

/* The sender's steps. `readers` is how many receivers the message is for. */
void post_slot(RingControl *control, int slot, uint64_t seq, uint32_t form, int readers);
int phase_in(const Row *row, int slot, uint64_t seq);
int row_disarm(Row *row); /* whether its bell is to be rung */

/* A receiver's. */
/* Asks at once for the cache lines that taking the message would else miss one after another. */
void prefetch_slot(const RingControl *control, int slot, uint64_t seq, const char *header);
int slot_of(const RingControl *control, uint64_t seq);                  /* or -1 */
int claim_slot(Row *row, RingControl *control, int slot, uint64_t seq); /* whether it has it */
/* Asks for the slot TO_ONE or TO_MANY, and returns how it is lent, if that is to this receiver too;
 * else UNLENT. */
uint32_t borrow_slot(RingControl *control, int slot, uint32_t wanted);
void note_progress(Row *row, uint64_t next, uint64_t got, uint64_t dropped);
void set_phase(Row *row, Cell *done, int slot, uint64_t seq, int phase);
void note_change_of_row(Cell *done); /* it wakes the sender; `set_phase` does it too */
