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

uint64_t end_of(const Receiving *self) {
    return self->stop_at ? self->stop_at : atomic_load(&self->ring.control->end);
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
    if (self->slot[index].seq < self->next_seq) /* it had been put back */
        note_progress(self->row, self->next_seq, --self->got, ++self->dropped);
    return_slot(self, index);
}

static int may_take(const Receiving *self, int draining) {
    return draining < self->most_draining && self->count[IN_HAND] + draining < self->ring.max_held;
}

/* So that the newest message is not queued behind work on older ones. None, or the blockers. */
static PyObject *await_own(Receiving *self) {
    Cell *done = self->done->cell;
    const uint64_t seen = cell_value(done);
    int draining = 0;
    for (int slot = 0; slot < self->slot_extent; slot++)
        draining += phase_in(self->row, slot, self->slot[slot].seq) == DRAINS;
    if (may_take(self, draining) || cell_failure(done)) Py_RETURN_NONE;
    PyObject *list =
        add_blocker(Py_None, OBJECT(self), done->shared, done->word, seen + 1, HOST_WORD);
    for (int slot = 0; slot < self->slot_extent; slot++)
        if (phase_in(self->row, slot, self->slot[slot].seq) == DRAINS)
            list = add_blocker(list, OBJECT(self), done->shared, &self->row->uses[slot],
                               USE(self->slot[slot].seq, RETURNED), STREAM_WORD);
    if (list && may_take(self, (int)PyList_Size(list) - 1))
        REPLACE(list, Py_NewRef(Py_None)); /* enough have drained meanwhile */
    return list;
}

/* Under `latest`, a claim is kept while its message is unfinished. A sender may run ahead of its
 * stream, and each look would else turn to a newer message, which is unfinished too. */
static void drop_stale_claims(Receiving *self, uint64_t wanted) {
    const uint64_t finished = cell_value(self->ring.filled->cell);
    for (int index; (index = oldest_slot(self, CLAIMED)) >= 0; let_go(self, index)) {
        Slot *slot = &self->slot[index];
        if (slot->seq >= wanted || slot->seq > finished) return;
        if (!slot->ready_since) slot->ready_since = now();
        if (finished < wanted &&
            (now() - slot->ready_since < FRESH_FOR || cell_failure(self->ring.filled->cell)))
            return;
    }
}

/* It will take nothing before `seq`. What was sent before it joined counts as no drop. */
static void skip_to(Receiving *self, uint64_t seq) {
    const uint64_t from = self->next_seq > self->first_seq ? self->next_seq : self->first_seq;
    if (seq > from) self->dropped += seq - from;
    self->next_seq = seq;
}

static void claim_or_skip(Receiving *self, uint64_t seq) {
    const int slot = slot_of(self->ring.control, seq);
    if (slot >= 0 && claim(self, slot, seq)) {
        /* One from before this receiver joined may have been lent writable to another. */
        if (seq >= self->first_seq ||
            (self->slot[slot].lent = borrow_slot(self->ring.control, slot, TO_MANY)))
            return;
        return_slot(self, slot);
    }
    skip_to(self, seq + 1);
    note_progress(self->row, self->next_seq, self->got, self->dropped);
}

static PyObject *find(Receiving *self, Next *next) {
    Ring *ring = &self->ring;
    Cell *filled = ring->filled->cell;
    for (;;) {
        /* The failure is read first, so that a message sent just before it is still seen. */
        const unsigned failed = cell_failure(filled);
        const uint64_t promised = cell_promised(filled);
        const uint64_t end = end_of(self);
        const uint64_t newest = end && end <= promised ? end - 1 : promised;
        const uint64_t backlog = (uint64_t)self->backlog;
        const uint64_t wanted = newest > backlog ? newest - backlog + 1 : 1;
        if (check_connected(self) < 0) return NULL;
        if (backlog) drop_stale_claims(self, wanted);
        if ((next->slot = oldest_slot(self, CLAIMED)) >= 0) {
            next->seq = self->slot[next->slot].seq;
            Py_RETURN_NONE;
        }
        next->seq = self->next_seq;
        if (end && next->seq >= end) return raising(RAISE(self, "ended", ""));
        if (newest < next->seq)
            return failed ? raising(RAISE(self, "lost", "K", next->seq))
                          : await_filled(self, next->seq, PROMISE);
        if (!backlog) {
            if ((next->slot = slot_of(ring->control, next->seq)) >= 0) Py_RETURN_NONE;
            break;
        }
        PyObject *blockers = await_own(self);
        if (blockers != Py_None) return blockers;
        Py_DECREF(blockers);
        claim_or_skip(self, wanted > next->seq ? wanted : next->seq);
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
        skip_to(self, next->seq);
        self->got += next->form != PART;
        note_progress(self->row, ++self->next_seq, self->got, self->dropped);
    }
    set_slot_state(self, next->slot, IN_HAND);
    slot->thread = this_thread();
    slot->task = task;
    slot->sent_at = atomic_load(&self->ring.control->slots[next->slot].time);
    atomic_store_explicit(&self->row->age, now() - slot->sent_at, memory_order_relaxed);
    return 0;
}

PyObject *look(Receiving *self, Next *next, int a_start) {
    Cell *filled = self->ring.filled->cell;
    for (;;) {
        PyObject *answer = find(self, next);
        if (answer != Py_None) return answer;
        Py_DECREF(answer);
        /* Under `latest` there are only messages. */
        next->form =
            self->backlog ? MESSAGE : atomic_load(&self->ring.control->slots[next->slot].form);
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
