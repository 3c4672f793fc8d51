/* See sending.h. */
#include "channel/sending.h"
#include "arrays/header.h"
#include "channel/turn.h"

#include <sys/eventfd.h>

int check_open(void *object) {
    Ring *ring = object;
    return ring->closed ? RAISE(ring, "closed_error", "") : ring_check_fork(ring);
}

int begin(Sending *self, const Deadline *deadline) {
    self->pauses += self->ring.turn != 0;
    if (check_open(self) < 0 || take_turn(&self->ring, deadline, check_open) < 0) return -1;
    return self->cleared = 0;
}

void ring_bells(Sending *self) {
    ReceiverRow *member;
    EACH_MEMBER(member, self->members)
        if (row_disarm(member->row)) eventfd_write(member->bell, 1);
}

int alert(Sending *self) {
    if (check_open(self) < 0) return -1;
    cell_alert(self->ring.filled->cell);
    ring_bells(self);
    return 0;
}

/* Orders `stream` after the last one, while that has work of this sender. Both write `filled`,
 * whose values must rise, and both may write one slot. */
int switch_to(Sending *self, Stream *stream, const Deadline *deadline) {
    Stream *last = self->last_stream;
    const int pending = self->unpublished || cell_value(self->ring.filled->cell) < self->published;
    if (memory_track(&self->ring.memory, stream) < 0) return -1;
    if (pending && last && !last->is_inline && !same_stream(last, stream)) {
        PyObject *limit = deadline_object(deadline);
        self->pauses++;
        if (!limit || CALL(self, "follow", "OON", last, stream, limit) < 0) return -1;
    }
    if (!same_stream(self->last_stream, stream))
        REPLACE(self->last_stream, Py_NewRef(OBJECT(stream)));
    self->attempts++;
    self->unpublished = 1;
    return 0;
}

int check_heard(Sending *self) {
    ReceiverRow *member;
    if (!self->requires_receiver) return 0;
    EACH_MEMBER(member, self->members)
        if (is_present(member)) return 0;
    return RAISE(self, "unheard_error", "");
}

static PyObject *try_to_acquire(void *self) {
    PyObject *answer = check_open(self) < 0 || check_heard(self) < 0 ? NULL : free_slot(self);
    ((Sending *)self)->pauses += is_blocked(answer);
    return answer;
}

static PyObject *awaited(void *self) { return ASK(self, "awaited", ""); }

static int fit(Sending *self, uint64_t nbytes) {
    self->latest_bytes = nbytes;
    if (nbytes >= self->largest) self->largest = nbytes ? nbytes : 1;
    if (nbytes <= self->slot_bytes && !self->refit) return 0;
    self->pauses++;
    return CALL(self, "resize_for", "K", nbytes);
}

int acquire(Sending *self, uint64_t nbytes, Stream *stream, const Deadline *deadline, int patient) {
    if (fit(self, nbytes) < 0 || switch_to(self, stream, deadline) < 0) return -1;
    PyObject *number = until(try_to_acquire, awaited, self, deadline);
    const int slot = number ? (int)PyLong_AsLong(number) : -1;
    self->cleared = 0;
    blame(self, 0);
    Py_XDECREF(number);
    if (slot < 0 || !self->unmapped || !patient) return slot;
    self->pauses++;
    PyObject *limit = deadline_object(deadline);
    return !limit || CALL(self, "let_receivers_map", "N", limit) < 0 ? -1 : slot;
}

uint64_t slot_address(const Sending *self, int slot) {
    return self->ring.places[slot].memory->ptr + self->ring.places[slot].offset;
}

PyObject *publish(Sending *self, int index, Stream *stream, int form, PyObject *body,
                  PyObject *meta, int state) {
    Ring *ring = &self->ring;
    const uint64_t seq = self->published + 1;
    if (check_open(self) < 0 ||
        write_header(ring->places[index].header, HEADER_ROOM, body, meta) < 0)
        return NULL;
    /* Submitting releases the GIL. If another thread closes meanwhile, `end` takes this number. */
    if (timeline_submit(ring->filled, stream, seq, state) < 0 || check_open(self) < 0) return NULL;
    ReceiverRow *member;
    int readers = 0;
    EACH_MEMBER(member, self->members)
        readers += PyTuple_Size(self->members) > 1 && is_reader(self, member);
    post_slot(ring->control, index, seq, (uint32_t)form, readers);
    self->slot[index] = (PoolSlot){.seq = seq,
                                   .state = SENT,
                                   .form = (char)form,
                                   .owed = form == MESSAGE,
                                   .closing = self->slot[index].closing};
    self->busy++;
    self->published = seq;
    self->unpublished = 0;
    self->sent += form != PART;
    cell_promise(ring->filled->cell, seq);
    ring_bells(self);
    return PyLong_FromUnsignedLongLong(seq);
}
