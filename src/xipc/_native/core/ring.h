/* A channel's ring: its control words, its slots' headers, and its receivers' rows.
 *
 * The sender writes a slot's header, submits the message's number to `filled`, and promises it.
 * A receiver that sees the promise makes its stream wait for the value. To release, it submits its
 * next ticket to `done`, stores that ticket and the message's number in its row, and promises the
 * ticket. The sender makes its stream wait for that ticket before it fills the slot again.
 *
 * Under `latest` nobody waits. The sender zeroes a slot's number and then reads the tickets; a
 * receiver stores HELD as its ticket and then reads the number. So they never both get the slot. */
#pragma once

#include "core/cell.h"
#include "core/header.h"

#define HEADER_BYTES (256 * 1024) /* of the control words, and then of each slot's header */
#define HEADER_ROOM (HEADER_BYTES - sizeof(Head))
#define SLOT_BITS 10
#define MAX_SLOTS (1 << SLOT_BITS)
#define HELD POISON       /* the ticket of a slot in use: one that `done` never reaches */
#define LEFT (POISON - 1) /* what a receiver promises when it closes */

/* The words of `control`. NEWEST, which is seq << SLOT_BITS | slot, and each slot's number are for
 * `latest`. END is the number after the last. ABORTED is the last of an abandoned transfer. */
enum { NEWEST, END, ABORTED, SLOT_SEQ };
enum { MESSAGE = 1, BEGIN, PART }; /* the forms of a slot */

/* The words of a receiver's row: ROW_READY, which is 0 until it has joined, RELEASED and TICKET for
 * each slot, and ARMED for its bell. */
#define ROW_READY 0
#define RELEASED(slot) (1 + 2 * (size_t)(slot))
#define TICKET(slot) (2 + 2 * (size_t)(slot))
#define ARMED(slots) (1 + 2 * (size_t)(slots))
#define ROW_WORDS(slots) (ARMED(slots) + 1)

typedef struct {
    uint64_t value; /* of `done`; 0 to wait for the receiver's process to exit */
    int promise;    /* the promise of that value is enough */
} Awaited;

char *slot_header(_Atomic uint64_t *control, int slot);
void row_release(_Atomic uint64_t *row, int slot, uint64_t ticket, uint64_t seq);
/* Whether the host must wait for this receiver before the slot is filled, and for what. */
int row_holds_up(_Atomic uint64_t *row, const Cell *done, int slot, uint64_t seq, int host_waits,
                 Awaited *awaited);
int row_disarm(_Atomic uint64_t *row, int slots); /* whether its bell is to be rung */

/* These are for `latest`. */
void set_newest(_Atomic uint64_t *control, int slot, uint64_t seq);
int row_claim(_Atomic uint64_t *row, _Atomic uint64_t *control, int slot,
              uint64_t seq); /* whether it has that message */
int row_reads(_Atomic uint64_t *row, const Cell *done, int slot);
