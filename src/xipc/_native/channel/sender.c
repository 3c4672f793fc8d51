/* The sender's end of a channel, as Python sees it. See pool.h and sending.h. */
#include "arrays/header.h"
#include "channel/reservation.h"
#include "channel/turn.h"
#include "core/clock.h"
#include "sync/ranges.h"
#include "sync/retirer.h"

#include <stdio.h>

/* The stream of a message that was given up, if it may still be writing the slot. */
static Stream *abandoned(const Sending *self) {
    Stream *stream = self->last_stream;
    return self->unpublished && !self->ring.turn && !stream->is_inline ? stream : NULL;
}

/* (stream, attempt), or None. Pass the attempt to `settle` once the stream has caught up. */
static PyObject *py_abandoned(PyObject *object, PyObject *unused) {
    Stream *stream = abandoned((Sending *)object);
    return stream ? Py_BuildValue("OK", stream, ((Sending *)object)->attempts) : Py_NewRef(Py_None);
}

static PyObject *py_settle(PyObject *object, PyObject *number) {
    Sending *self = (Sending *)object;
    uint64_t attempt;
    if (!as_u64(number, &attempt)) return NULL;
    if (attempt == self->attempts) self->unpublished = 0;
    Py_RETURN_NONE;
}

/* None if a message can be sent at once; else the blockers. */
static PyObject *blockers_of(Sending *self, int on_the_cpu) {
    Ring *ring = &self->ring;
    if (check_open(self) < 0 || check_heard(self) < 0) return NULL;
    if (ring->turn == this_thread()) return raising(RAISE(self, "reentered", ""));
    if (ring->turn) return turn_blockers(ring);
    Cell *filled = ring->filled->cell;
    /* A copy by the CPU must wait until the last message's stream has written `filled`. */
    if (on_the_cpu && cell_value(filled) < self->published && !cell_failure(filled))
        return Py_BuildValue("[(OKi)]", ring->filled->cell_object, self->published, STREAM_WORD);
    if (self->busy < self->total && !atomic_load(&ring->control->starved)) return held_up(self);
    /* It may have to add a slot, which lets other threads run. */
    const int latest = self->latest_slot;
    ring->turn = this_thread();
    self->cleared = 0;
    PyObject *answer = free_slot(self);
    self->latest_slot = latest;
    end_turn(ring);
    if (answer && !is_blocked(answer)) REPLACE(answer, Py_NewRef(Py_None));
    return answer;
}

static PyObject *py_blockers(PyObject *self, PyObject *on_the_cpu) {
    return blockers_of((Sending *)self, on_the_cpu == Py_True);
}

/* Unless `patient`, a call gives up where it would wait for another thread, a receiver or an
 * abandoned message. */
static int begin_unless_blocked(Sending *self, const Deadline *deadline, int patient,
                                int on_the_cpu) {
    PyObject *blocked = patient ? Py_NewRef(Py_None) : blockers_of(self, on_the_cpu);
    Py_XDECREF(blocked);
    if (!blocked) return -1;
    if (blocked != Py_None || (!patient && (self->ring.turn || (on_the_cpu && abandoned(self)))))
        return 1;
    if (begin(self, deadline) < 0) return -1;
    self->cleared = !patient;
    return 0;
}

static PyObject *py_turn(PyObject *object, PyObject *args) {
    PyObject *timeout;
    Deadline deadline;
    int patient = 1, on_the_cpu = 0;
    if (!PyArg_ParseTuple(args, "O|pp", &timeout, &patient, &on_the_cpu) ||
        deadline_from(timeout, &deadline))
        return NULL;
    int blocked = begin_unless_blocked((Sending *)object, &deadline, patient, on_the_cpu);
    return blocked < 0 ? NULL : turn_object(blocked ? NULL : (Ring *)object);
}

/* (nbytes, stream, timeout, patient) gives (slot, address). */
static PyObject *py_acquire(PyObject *object, PyObject *args) {
    Sending *self = (Sending *)object;
    PyObject *timeout;
    Stream *stream;
    Deadline deadline;
    uint64_t nbytes;
    int patient = 1;
    if (!PyArg_ParseTuple(args, "O&O!O|p", as_u64, &nbytes, stream_type, &stream, &timeout,
                          &patient) ||
        deadline_from(timeout, &deadline))
        return NULL;
    int slot = check_open(self) < 0 ? -1 : acquire(self, nbytes, stream, &deadline, patient);
    return slot < 0 ? NULL : Py_BuildValue("iK", slot, slot_address(self, slot));
}

static PyObject *py_await_return(PyObject *self, PyObject *args) {
    uint64_t seq;
    int slot;
    if (!PyArg_ParseTuple(args, "iO&", &slot, as_u64, &seq) || check_open(self) < 0) return NULL;
    return slot < 0 || slot >= POOL_SLOTS ? raising(ring_check_slot((Ring *)self, slot))
                                          : await_return((Sending *)self, slot, seq);
}

static PyObject *py_switch_to(PyObject *self, PyObject *args) {
    PyObject *timeout;
    Stream *stream;
    Deadline deadline;
    if (!PyArg_ParseTuple(args, "O!O", stream_type, &stream, &timeout) ||
        deadline_from(timeout, &deadline))
        return NULL;
    return switch_to((Sending *)self, stream, &deadline) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_publish(PyObject *self, PyObject *args) {
    PyObject *body, *meta;
    Stream *stream;
    int slot, form;
    if (!PyArg_ParseTuple(args, "iO!iOO", &slot, stream_type, &stream, &form, &body, &meta))
        return NULL;
    if (ring_check_slot((Ring *)self, slot) < 0) return NULL;
    return publish((Sending *)self, slot, stream, form, body, meta, MAYBE_IDLE);
}

/* 1 if the tree is the usual message, and fits. */
static int read_usual(Sending *self, PyObject *const *args, Tensors *tensors) {
    const int usual = tensors_read(&self->ring.memory, args[0], args[1], tensors);
    if (usual <= 0 || tensors->nbytes <= self->slot_bytes) return usual;
    tensors_clear(tensors);
    return 0;
}

/* (skeleton, leaves, meta, timeout, patient) gives the message's number; or False if it is not
 * patient and would wait; or None if it is not the usual message, or does not fit. */
static PyObject *py_send(Sending *self, PyObject *const *args, Py_ssize_t given) {
    PyObject *seq = NULL;
    Deadline deadline;
    Tensors tensors;
    if (!expect_arguments(given, 5) || deadline_from(args[3], &deadline) < 0 || alert(self) < 0)
        return NULL;
    retirer_dispose(linked.retirer);
    const uint64_t pauses = self->pauses;
    int usual = read_usual(self, args, &tensors);
    if (usual <= 0) return usual ? NULL : Py_NewRef(Py_None);
    PyObject *range = range_open("xipc.send");
    self->pauses += range != NULL;
    Stream *stream = (Stream *)Py_NewRef(OBJECT(tensors.route->stream));
    PyObject *meta = encode_meta(args[2], PyBytes_Size(tensors.body), HEADER_ROOM);
    const int patient = args[4] == Py_True;
    const int blocked =
        meta ? begin_unless_blocked(self, &deadline, patient, stream->is_inline) : -1;
    const int slot = blocked ? -1 : acquire(self, tensors.nbytes, stream, &deadline, patient);
    if (slot >= 0 && tensors.may_move && self->pauses != pauses) {
        tensors_clear(&tensors);
        usual = read_usual(self, args, &tensors);
    }
    if (blocked > 0 || !usual || (usual > 0 && slot >= 0 && !patient && self->unmapped))
        seq = Py_NewRef(usual ? Py_False : Py_None);
    else if (slot >= 0 && usual > 0 &&
             !tensors_copy(&tensors, slot_address(self, slot), linked.retirer))
        seq = publish(self, slot, stream, MESSAGE, tensors.body, meta,
                      tensors.count ? BUSY : MAYBE_IDLE);
    if (seq && PyLong_CheckExact(seq)) self->sent_bytes += tensors.nbytes;
    if (!blocked) end_turn(&self->ring);
    if (usual > 0) tensors_clear(&tensors);
    RELEASE(meta, stream);
    range_close(range);
    return seq;
}

static PoolSlot *slot_with(Sending *self, uint64_t seq) {
    for (int index = 0; index < self->ring.extent; index++)
        if (self->slot[index].state == SENT && self->slot[index].seq == seq)
            return &self->slot[index];
    return NULL;
}

/* What is kept for a new receiver, but for the rest of a transfer whose beginning has gone. */
static uint64_t first_for_a_joiner(Sending *self) {
    uint64_t first = self->unheard ? self->unheard_from : self->published + 1;
    for (const PoolSlot *slot; (slot = slot_with(self, first)) && slot->form == PART;) first++;
    return first;
}

/* Starts it at the message that it wants, or as near as those are still whole for it. */
static void reach_back(Sending *self, ReceiverRow *joiner) {
    RingControl *control = self->ring.control;
    for (; joiner->next && joiner->first_seq > joiner->next; joiner->first_seq--) {
        const int slot = slot_of(control, joiner->first_seq - 1);
        if (slot < 0 || self->slot[slot].state != SENT || !borrow_slot(control, slot, TO_MANY))
            return;
        joiner->inherited++;
    }
}

/* A joiner may not write on the messages that wait for it, if they are kept for a successor too. */
static void share_with_places(Sending *self, uint64_t first) {
    ReceiverRow *member;
    EACH_MEMBER(member, self->members)
        for (uint64_t seq = first; member->vacant && seq <= self->published; seq++) {
            const int slot = slot_of(self->ring.control, seq);
            if (slot >= 0) borrow_slot(self->ring.control, slot, TO_MANY);
        }
}

/* Replaces the receivers; False if transfers keep a new one out. Python makes one such call at a
 * time. */
static PyObject *py_set_members(PyObject *object, PyObject *members) {
    Sending *self = (Sending *)object;
    ReceiverRow *member;
    if (!expect_type(members, &PyTuple_Type)) return NULL;
    survey(self);
    const uint64_t first = first_for_a_joiner(self);
    const int inside_one = self->transfer_from && first > self->transfer_from;
    EACH_MEMBER(member, members) {
        if (!expect_type(OBJECT(member), receiver_row_type)) return NULL;
        if (!member->first_seq && (inside_one || (member->backlog && self->carries_transfers)))
            Py_RETURN_FALSE;
    }
    EACH_MEMBER(member, members) {
        if (member->first_seq) continue;
        member->first_seq = first;
        share_with_places(self, first);
        reach_back(self, member);
    }
    ring_note_change(&self->ring);
    REPLACE(self->members, Py_NewRef(members));
    Py_RETURN_TRUE;
}

/* Surveys, and gives how many messages and transfers are kept for the next receiver, not counting
 * those that a receiver has left unread of its own accord. */
static PyObject *py_survey(PyObject *object, PyObject *unused) {
    Sending *self = (Sending *)object;
    long owed = 0;
    survey(self);
    for (int index = 0; self->unheard && index < self->ring.extent; index++) {
        const PoolSlot *slot = &self->slot[index];
        owed +=
            slot->state == SENT && slot->owed && slot->seq >= self->unheard_from && !slot->declined;
    }
    return PyLong_FromLong(owed);
}

static PyObject *py_commit_transfer(PyObject *self, PyObject *unused) {
    PoolSlot *last = slot_with((Sending *)self, ((Sending *)self)->published);
    if (last) last->owed = 1;
    Py_RETURN_NONE;
}

/* The caller has been told, so the transfer is owed to nobody, and a later receiver skips it. */
static void give_up_transfer(Sending *self) {
    RingControl *control = self->ring.control;
    blame(self, 0);
    if (!self->transfer_from || self->published < self->transfer_from) return;
    atomic_store(&control->aborted, self->published);
    survey(self);
    for (int index = 0; index < self->ring.extent; index++) {
        PoolSlot *slot = &self->slot[index];
        if (slot->state != SENT || slot->seq < self->transfer_from) continue;
        slot->form = PART;
        slot->owed = 0;
        if (!self->listeners) atomic_store(&control->slots[index].form, PART);
    }
    if (!self->listeners && self->unheard_from >= self->transfer_from)
        self->unheard_from = self->published + 1;
}

static PyObject *py_give_up_transfer(PyObject *self, PyObject *unused) {
    give_up_transfer((Sending *)self);
    Py_RETURN_NONE;
}

/* (fields, handle) */
static PyObject *py_add_segment(PyObject *object, PyObject *args) {
    Sending *self = (Sending *)object;
    RingControl *control = self->ring.control;
    PyObject *fields;
    const char *handle;
    int first, count;
    if (!PyArg_ParseTuple(args, "Os", &fields, &handle) ||
        ring_add_segment(&self->ring, fields, &first, &count) < 0)
        return NULL;
    snprintf(control->handles[first], HANDLE_ROOM, "%s", handle);
    for (int index = first + count - 1; index >= first; index--) {
        self->slot[index] = (PoolSlot){0};
        atomic_store(&control->slots[index].segment, self->ring.places[index].segment);
    }
    count_slots(self);
    return PyLong_FromUnsignedLongLong(atomic_fetch_add(&control->generation, 1) + 1);
}

/* (number, closing). A segment that is closing goes as soon as its slots are free: then True. */
static PyObject *py_close_segment(PyObject *object, PyObject *args) {
    Sending *self = (Sending *)object;
    Ring *ring = &self->ring;
    uint64_t segment;
    int closing, in_use = 0;
    if (!PyArg_ParseTuple(args, "O&p", as_u64, &segment, &closing)) return NULL;
    const int first = (int)(segment % POOL_SLOTS);
    int end = first;
    for (; end < ring->extent && ring->places[end].segment == segment; end++) {
        self->slot[end].closing = (char)closing;
        in_use |= self->slot[end].state != FREE_SLOT || (ring->turn && end == self->latest_slot);
    }
    if (!closing || in_use || end == first) Py_RETURN_FALSE;
    for (int index = first; index < end; index++)
        atomic_store(&ring->control->slots[index].segment, 0);
    atomic_fetch_add(&ring->control->generation, 1);
    self->total -= ring->places[first].nbytes == self->slot_bytes ? end - first : 0;
    ring_drop_segment(ring, segment);
    Py_RETURN_TRUE;
}

static PyObject *py_use_slots_of(PyObject *object, PyObject *nbytes) {
    Sending *self = (Sending *)object;
    if (!as_u64(nbytes, &self->slot_bytes)) return NULL;
    count_slots(self);
    Py_RETURN_NONE;
}

static PyObject *py_busy_bytes(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(bytes_in_use((Sending *)self, 0));
}

static PyObject *py_stop_waiting(PyObject *self, PyObject *unused) {
    blame((Sending *)self, 0);
    Py_RETURN_NONE;
}

static PyObject *py_end(PyObject *object, PyObject *cleanly) {
    Sending *self = (Sending *)object;
    Ring *ring = &self->ring;
    give_up_transfer(self);
    if (!ring->closed && cleanly == Py_True) {
        atomic_store(&ring->control->end, self->published + 1);
        cell_promise(ring->filled->cell, self->published + 1); /* wakes the receivers */
        ring_bells(self);
    }
    ring->closed = 1;
    ring_note_change(ring);
    ReceiverRow *member; /* a task may sleep on any of their cells */
    EACH_MEMBER(member, self->members) note_change_of_row(member->done->cell);
    Py_RETURN_NONE;
}

static PyObject *py_ring_bells(PyObject *self, PyObject *unused) {
    ring_bells((Sending *)self);
    Py_RETURN_NONE;
}

static int sending_init(Sending *self, PyObject *args, PyObject *kwargs) {
    PyObject *fields, *required;
    int skips;
    if (!PyArg_ParseTuple(args, "OOp", &fields, &required, &skips) ||
        ring_init(&self->ring, fields) < 0)
        return -1;
    self->requires_receiver = required == Py_True;
    self->keeps_unheard = required != Py_False && !skips;
    self->keeps_newest = (char)skips;
    self->latest_slot = -1;
    self->unheard_from = 1;
    if (!(self->slot = calloc(POOL_SLOTS, sizeof *self->slot))) return discard(PyErr_NoMemory());
    return (self->members = PyTuple_New(0)) ? 0 : -1;
}

static void sending_dealloc(Sending *self) {
    ring_clear(&self->ring);
    free(self->slot);
    RELEASE(self->members, self->last_stream, self->last_plan);
    free_instance(OBJECT(self));
}

static PyMethodDef sending_methods[] = {
    {"turn", py_turn, METH_VARARGS, NULL},
    {"blockers", py_blockers, METH_O, NULL},
    {"abandoned", py_abandoned, METH_NOARGS, NULL},
    {"settle", py_settle, METH_O, NULL},
    {"acquire", py_acquire, METH_VARARGS, NULL},
    {"await_return", py_await_return, METH_VARARGS, NULL},
    {"switch_to", py_switch_to, METH_VARARGS, NULL},
    {"publish", py_publish, METH_VARARGS, NULL},
    {"send", FAST(py_send), NULL},
    {"reserve", FAST(py_reserve), NULL},
    {"set_members", py_set_members, METH_O, NULL},
    {"survey", py_survey, METH_NOARGS, NULL},
    {"commit_transfer", py_commit_transfer, METH_NOARGS, NULL},
    {"give_up_transfer", py_give_up_transfer, METH_NOARGS, NULL},
    {"add_segment", py_add_segment, METH_VARARGS, NULL},
    {"close_segment", py_close_segment, METH_VARARGS, NULL},
    {"use_slots_of", py_use_slots_of, METH_O, NULL},
    {"busy_bytes", py_busy_bytes, METH_NOARGS, NULL},
    {"stop_waiting", py_stop_waiting, METH_NOARGS, NULL},
    {"ring_bells", py_ring_bells, METH_NOARGS, NULL},
    {"end", py_end, METH_O, NULL},
    {0},
};

static PyMemberDef sending_members[] = {
    FIELD(Sending, members, T_OBJECT_EX),
    FIELD(Sending, published, T_ULONGLONG),
    FIELD(Sending, sent, T_ULONGLONG),
    FIELD(Sending, lost, T_ULONGLONG),
    FIELD(Sending, unkept, T_ULONGLONG),
    FIELD(Sending, total, T_INT),
    FIELD(Sending, busy, T_INT),
    FIELD(Sending, own, T_INT),
    FIELD(Sending, unheard, T_INT),
    FIELD(Sending, latest_bytes, T_ULONGLONG),
    FIELD(Sending, slot_bytes, T_ULONGLONG),
    WRITABLE_FIELD(Sending, largest, T_ULONGLONG),
    WRITABLE_FIELD(Sending, keeps_unheard, T_BOOL),
    WRITABLE_FIELD(Sending, refit, T_BOOL),
    WRITABLE_FIELD(Sending, unmapped, T_BOOL),
    WRITABLE_FIELD(Sending, carries_transfers, T_BOOL),
    WRITABLE_FIELD(Sending, needed, T_INT),
    WRITABLE_FIELD(Sending, sent_bytes, T_ULONGLONG),
    WRITABLE_FIELD(Sending, transfer_from, T_ULONGLONG),
    {0},
};

DEFINE_TYPE(sending, Sending, .name = IN_EXT("Sending"), .init = sending_init,
            .dealloc = sending_dealloc, .methods = sending_methods, .members = sending_members);
