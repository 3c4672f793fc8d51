/* See finding.h. */
#include "channel/finding.h"
#include "core/clock.h"

#define FRESH_FOR                                                                                  \
    0.1 /* under `latest`, how long a finished message beats an unfinished newer one */

int check_connected(void *object) {
    Receiving *self = object;
    if (self->ring.closed) return RAISE(self, "closed_error", "");
    if (ring_check_fork(&self->ring) < 0) return -1;
    return cell_failure(self->done->cell) == OWNER_CLOSED ? RAISE(self, "disconnected", "") : 0;
}

static PyObject *await_filled(Receiving *self, uint64_t seq, int of) {
    return Py_BuildValue("[(OKi)]", self->ring.filled->cell_object, seq, of);
}

static int claim(Receiving *self, int index, uint64_t seq) {
    Slot *slot = &self->slot[index];
    /* A thread that is MARKING it has enqueued its write, which has landed, or `seq` were not in
     * the slot. That thread has only to get the GIL back. */
    while (slot->state == MARKING && slot->seq != seq &&
           phase_in(self->row, index, slot->seq) == RETURNED) {
        Py_BEGIN_ALLOW_THREADS
        nap(cell_nap(0, 1));
        Py_END_ALLOW_THREADS
    }
    if (slot->state != VACANT || !claim_slot(self->row, self->ring.control, index, seq)) return 0;
    set_slot_state(self, index, CLAIMED);
    slot->seq = seq;
    slot->lent = UNLENT;
    slot->ready_since = 0;
    return 1;
}

static void let_go(Receiving *self, int index) {
    self->dropped += self->slot[index].seq < self->next_seq; /* it had been put back */
    return_slot(self, index);
}

/* Messages whose streams still have work count against `max_held`. None, or the blockers. */
static PyObject *await_own(Receiving *self) {
    Cell *done = self->done->cell;
    const uint64_t seen = cell_value(done);
    int held = self->count[IN_HAND];
    for (int slot = 0; slot < self->slot_extent; slot++)
        held += phase_in(self->row, slot, self->slot[slot].seq) == DRAINS;
    if (held < self->ring.max_held || cell_failure(done)) Py_RETURN_NONE;
    PyObject *list =
        add_blocker(Py_None, OBJECT(self), done->shared, done->word, seen + 1, HOST_WORD);
    for (int slot = 0; slot < self->slot_extent; slot++)
        if (phase_in(self->row, slot, self->slot[slot].seq) == DRAINS)
            list = add_blocker(list, OBJECT(self), done->shared, &self->row->uses[slot],
                               USE(self->slot[slot].seq, RETURNED), STREAM_WORD);
    if (list && self->count[IN_HAND] + PyList_Size(list) - 1 < self->ring.max_held)
        REPLACE(list, Py_NewRef(Py_None)); /* enough have drained meanwhile */
    return list;
}

/* Under `latest`, a claim is kept while its message is unfinished. A sender may run ahead of its
 * stream, and each look would else turn to a newer message, which is unfinished too. */
static void drop_stale_claims(Receiving *self, uint64_t newest) {
    const uint64_t finished = cell_value(self->ring.filled->cell);
    for (int index; (index = oldest_slot(self, CLAIMED)) >= 0; let_go(self, index)) {
        Slot *slot = &self->slot[index];
        if (slot->seq >= newest || slot->seq > finished) return;
        if (!slot->ready_since) slot->ready_since = now();
        if (finished < newest &&
            (now() - slot->ready_since < FRESH_FOR || cell_failure(self->ring.filled->cell)))
            return;
    }
}

/* 1 if it has claimed `seq`, 0 if that is not for this receiver, and -1 if it has gone. */
static int claim_newest(Receiving *self, uint64_t seq) {
    const int slot = slot_of(self->ring.control, seq);
    if (slot < 0 || !claim(self, slot, seq)) return -1;
    if (seq >= self->first_seq) return 1;
    /* It is from before this receiver joined, and may have been lent writable to another. */
    if ((self->slot[slot].lent = borrow_slot(self->ring.control, slot, TO_MANY))) return 1;
    return_slot(self, slot);
    self->next_seq = seq + 1;
    return 0;
}

static PyObject *find(Receiving *self, Next *next) {
    Ring *ring = &self->ring;
    Cell *filled = ring->filled->cell;
    for (uint64_t missed = 0;;) {
        /* The failure is read first, so that a message sent just before it is still seen. */
        const unsigned failed = cell_failure(filled);
        const uint64_t promised = cell_promised(filled), end = atomic_load(&ring->control->end);
        const uint64_t newest = end && end <= promised ? end - 1 : promised;
        if (check_connected(self) < 0) return NULL;
        if (ring->max_held) drop_stale_claims(self, newest);
        if ((next->slot = oldest_slot(self, CLAIMED)) >= 0) {
            next->seq = self->slot[next->slot].seq;
            Py_RETURN_NONE;
        }
        next->seq = self->next_seq;
        if (end && next->seq >= end) return raising(RAISE(self, "ended", ""));
        if (newest < next->seq)
            return failed ? raising(RAISE(self, "lost", "K", next->seq))
                          : await_filled(self, next->seq, PROMISE);
        if (!ring->max_held) {
            if ((next->slot = slot_of(ring->control, next->seq)) >= 0) Py_RETURN_NONE;
            break;
        }
        PyObject *blockers = await_own(self);
        if (blockers != Py_None) return blockers;
        Py_DECREF(blockers);
        if (missed == newest) break;
        if (claim_newest(self, newest) < 0) missed = newest;
    }
    return raising(check_connected(self) < 0 ? -1 : MALFORMED("a channel's message is in no slot"));
}

int take(Receiving *self, const Next *next, uint64_t task) {
    Slot *slot = &self->slot[next->slot];
    const int claimed = slot->state == CLAIMED && slot->seq == next->seq;
    if (!claimed && !claim(self, next->slot, next->seq))
        return check_connected(self) < 0 ? -1 : MALFORMED("a channel's message is in no slot");
    /* A sender that has disconnected this receiver may have left the message to the next. */
    if (check_connected(self) < 0) {
        if (slot->state == CLAIMED) return_slot(self, next->slot);
        return -1;
    }
    if (next->seq >= self->next_seq) {
        self->dropped += next->seq - self->next_seq;
        self->next_seq = next->seq + 1;
    }
    set_slot_state(self, next->slot, IN_HAND);
    slot->thread = this_thread();
    slot->task = task;
    return 0;
}

PyObject *look(Receiving *self, Next *next, int a_start) {
    Cell *filled = self->ring.filled->cell;
    for (;;) {
        PyObject *answer = find(self, next);
        if (answer != Py_None) return answer;
        Py_DECREF(answer);
        /* Under `latest` there are only messages. */
        next->form = self->ring.max_held ? MESSAGE
                                         : atomic_load(&self->ring.control->slots[next->slot].form);
        if (!a_start || next->form != PART) break;
        if (take(self, next, 0) < 0) return NULL;
        return_slot(self, next->slot);
    }
    const unsigned failed = cell_failure(filled);
    if (cell_value(filled) >= next->seq)
        return failed && self->fleeting ? ASK(self, "check_memory", "K", next->seq)
                                        : Py_NewRef(Py_None);
    return failed ? raising(RAISE(self, "lost", "K", next->seq))
                  : await_filled(self, next->seq, STREAM_WORD);
}
