/* See slots.h. */
#include "channel/slots.h"
#include "arrays/exchange.h"
#include "core/clock.h"
#include "core/watch.h"

void set_slot_state(Receiving *self, int slot, int state) {
    self->count[self->slot[slot].state]--;
    self->count[state]++;
    self->slot[slot].state = state;
}

int slots_held(const Receiving *self) { return self->ring.slots - self->count[FREE]; }

int oldest_slot(const Receiving *self, int state) {
    int found = -1;
    for (int slot = 0, left = self->count[state]; left; slot++) {
        if (self->slot[slot].state != state) continue;
        if (found < 0 || self->slot[slot].seq < self->slot[found].seq) found = slot;
        left--;
    }
    return found;
}

void free_slot(Receiving *self, int index) {
    Slot *slot = &self->slot[index];
    PyObject *stream = OBJECT(slot->stream), *use = slot->use;
    PyObject *tensors = slot->tensors, *exchange = slot->exchange;
    slot->stream = NULL;
    slot->use = slot->tensors = slot->exchange = NULL;
    set_slot_state(self, index, FREE);
    RELEASE(stream, use, tensors, exchange);
}

static int submit_ticket(Receiving *self, int index) {
    static const Deadline forever = {0, __builtin_inf()};
    Slot *slot = &self->slot[index];
    Cell *done = self->done->cell;
    if (slot->use && CALL(slot->use, "rejoin", "") < 0) return -1;
    /* The sender will overwrite them, so autograd must not use what it has saved of them. */
    if (slot->tensors && exchange_note_written(slot->exchange, slot->tensors) < 0) return -1;
    if (!cell_failure(done)) {
        const int pending = cell_value(done) < self->tickets;
        /* The CPU has finished with a slot that it read itself. If earlier tickets are pending,
         * this one goes behind them on the latest stream, so that the caller need not wait. */
        Stream *stream = pending && slot->stream->is_inline && self->ring.last_stream
                             ? self->ring.last_stream
                             : slot->stream;
        if (ring_switch(&self->ring, stream, pending, &forever) < 0 ||
            timeline_submit(self->done, stream, self->tickets + 1, MAYBE_IDLE) < 0)
            return -1;
        row_release(self->row, index, ++self->tickets, slot->seq);
        cell_promise(done, self->tickets);
    }
    free_slot(self, index);
    return 0;
}

/* `first` is a slot that is due, or -1. */
int release_due(Receiving *self, int first) {
    int result = 0;
    /* If a finaliser or a signal handler re-enters here, the outer call's loop releases its
     * slot. */
    if (self->releasing == this_thread() || !Py_IsInitialized()) return 0;
    /* Wait for another releasing thread: the ticket must precede whatever the caller enqueues
     * next. */
    for (const double start = self->releasing ? now() : 0; self->releasing; first = -1) {
        Py_BEGIN_ALLOW_THREADS
        nap(cell_nap(now() - start, 1));
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals() < 0) return -1;
    }
    self->releasing = this_thread();
    for (; !result && self->count[DUE]; first = -1)
        result = submit_ticket(self, first < 0 ? oldest_slot(self, DUE) : first);
    self->releasing = 0;
    if (!result && self->ring.closed && !slots_held(self)) cell_promise(self->done->cell, LEFT);
    return result;
}

/* Does nothing unless that message is still held, or its ticket is still to be submitted. */
int release_slot(Receiving *self, int slot, uint64_t seq) {
    if (self->slot[slot].state == FREE || self->slot[slot].state == RETURNED ||
        self->slot[slot].seq != seq)
        return 0;
    if (ring_check_fork(&self->ring) < 0) return -1;
    set_slot_state(self, slot, DUE);
    return release_due(self, slot);
}

/* Undoes `take`, for a message of which the user has seen nothing. It calls no driver. */
void put_back_slot(Receiving *self, int index, uint64_t seq) {
    Slot *slot = &self->slot[index];
    if (slot->state != TAKEN || slot->seq != seq || self->ring.born != forks) return;
    if (self->ring.closed) {
        set_slot_state(self, index, DUE);
    } else if (!self->ring.max_held) {
        set_slot_state(self, index, RETURNED);
    } else { /* under `latest` it is let go: the next call may find a newer message */
        if (self->next_seq == seq + 1) self->next_seq = seq;
        else self->dropped++;
        atomic_store(&self->row[TICKET(index)], 0);
        free_slot(self, index);
    }
    cell_interrupt(self->ring.filled->cell);
}
