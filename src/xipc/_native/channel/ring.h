/* What both ends of a channel share. The pages are a released format: see docs/formats.md.
 *
 * The sender writes a slot's header, submits the message's number to `filled`, and promises it.
 * A receiver that sees the promise makes its stream wait for the value. To release, it submits its
 * next ticket to `done`, stores that ticket and the message's number in its row, and promises the
 * ticket. The sender makes its stream wait for that ticket before it fills the slot again.
 *
 * Under `latest` nobody waits. The sender zeroes a slot's number and then reads the tickets; a
 * receiver stores HELD as its ticket and then reads the number. So they never both get the slot.
 *
 * An end is a Python class built on a type here. C calls its methods for what is rare: a change of
 * stream, a framework without the exchange API, and the wording of errors. */
#ifndef XIPC_RING_H
#define XIPC_RING_H

#include "arrays/message_memory.h"

#define SLOT_BITS 10
#define HELD POISON       /* the ticket of a slot in use: one that `done` never reaches */
#define LEFT (POISON - 1) /* what a receiver promises when it closes */
#define OWNER_CLOSED 3    /* the cause with which the sender fails `done`, to disconnect */

enum { NEWEST, END, ABORTED, SLOT_SEQ }; /* the words of `control` */
enum { MESSAGE = 1, BEGIN, PART };       /* the forms of a slot */

/* A receiver's row: its READY word, RELEASED and TICKET for each slot, and ARMED for its bell. */
#define RELEASED(slot) (1 + 2 * (size_t)(slot))
#define TICKET(slot) (2 + 2 * (size_t)(slot))
#define ARMED(slots) (1 + 2 * (size_t)(slots))

typedef struct Waiter {
    struct Waiter *next;
    uint64_t thread;
    _Atomic uint32_t granted;
} Waiter;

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
    char turn_wanted; /* by someone who watches `filled` for an interrupt */
    uint64_t turn;    /* the thread that has it, or 0 */
    Waiter *waiters;
    Stream *latest; /* the last stream that was given work */
    /* Tensors that were made ahead, for the slot and layouts that are likely to come next. */
    struct {
        PyObject *tensors, *layouts;
        int slot, inference;
    } ahead;
} Ring;

int ring_init(Ring *ring, PyObject *fields);
void ring_clear(Ring *ring);
int ring_check_fork(const Ring *ring);
int ring_check_slot(const Ring *ring, int slot);
char *ring_header(const Ring *ring, int slot);
int ring_switch(Ring *ring, Stream *stream, int pending, const Deadline *deadline);
/* The arrays at `offsets` in a slot, as a list. `use` gets their SlotUse, if they need one. */
PyObject *ring_arrays(Ring *ring, int slot, const Route *route, PyObject *layouts,
                      PyObject *offsets, const Deadline *deadline, PyObject **use);
void ring_make_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts,
                     PyObject *offsets);

int take_turn(Ring *ring, const Deadline *deadline, Check check);
void end_turn(Ring *ring);
PyObject *turn_object(Ring *ring); /* takes over the turn; with NULL, one that has ended */
PyObject *blocker(Cell *cell, uint64_t value, int promise); /* the arguments of a Watch */
PyObject *turn_blocker(Ring *ring);

/* receiver.c and message.c */

typedef struct Receiving Receiving;

typedef struct {
    PyObject_HEAD
    Receiving *receiving;
    PyObject *data, *meta;
    uint64_t seq;
    int slot;
    char seen;
} Message;

int release_slot(Receiving *receiving, int slot, uint64_t seq);
void put_back_slot(Receiving *receiving, int slot, uint64_t seq);

#endif
