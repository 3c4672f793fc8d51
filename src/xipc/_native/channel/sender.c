/* The sender's end of a ring: its receivers, finding a free slot, and publishing. See core/ring.h.
 *
 * A thread has the turn from before it picks a slot until it has published or given up. Nothing is
 * recorded before the publication, so a message that fails earlier leaves the ring as it was. */
#include "arrays/header.h"
#include "arrays/layout.h"
#include "channel/turn.h"
#include "core/clock.h"
#include "core/watch.h"
#include "sync/retirer.h"

#include <sched.h>
#include <sys/eventfd.h>

#define CLAIM_TIME 0.1
#define EXIT_POLL 1e-3

/* A receiver. Its signal counts the releases whose GPU work has finished. */
typedef struct {
    PyObject_HEAD
    Timeline *done;
    PyObject *kept;
    _Atomic uint64_t *row;
    Stream *tracked;
    uint64_t number, first_seq;
    int bell;     /* an eventfd */
    char ignored; /* it was disconnected, or its lease has ended */
} ReceiverRow;

typedef struct {
    Ring ring;
    PyObject *members; /* a tuple, which is replaced and never changed */
    PyObject *retirer;
    PyObject *last_plan;       /* of the last reservation */
    uint64_t published;        /* slots, so a transfer counts once for each part */
    uint64_t sent, sent_bytes; /* messages and whole transfers */
    uint64_t attempts;         /* messages begun, whether or not they were published */
    int newest_slot;
    char in_transfer, requires_receiver;
    char unpublished; /* a slot was acquired and not published, so `last_stream` may write it */
} Sending;

extern PyTypeObject *receiver_row_type, *reservation_type;

#define EACH_MEMBER(member, members)                                                               \
    for (Py_ssize_t i_ = 0;                                                                        \
         i_ < PyTuple_Size(members) && (member = (ReceiverRow *)PyTuple_GetItem(members, i_));     \
         i_++)

static int check_open(void *object) {
    Ring *ring = object;
    return ring->closed ? RAISE(ring, "closed_error", "") : ring_check_fork(ring);
}

static int begin(Sending *self, const Deadline *deadline) {
    return check_open(self) < 0 ? -1 : take_turn(&self->ring, deadline, check_open);
}

/* Under `block`: the slot of the next message, and the number of the one now in it, or 0. */
static int next_slot(const Sending *self, uint64_t *previous) {
    const uint64_t slots = (uint64_t)self->ring.slots;
    *previous = self->published >= slots ? self->published + 1 - slots : 0;
    return (int)(self->published % slots);
}

static int holds_up(const ReceiverRow *member, int slot, uint64_t seq, int on_the_cpu,
                    Awaited *awaited) {
    if (member->ignored || member->first_seq > seq) return 0;
    return row_holds_up(member->row, member->done->cell, slot, seq,
                        on_the_cpu || member->done->host_waits, awaited);
}

static int await_member(Sending *self, ReceiverRow *member, int slot, uint64_t seq, Stream *stream,
                        const Deadline *deadline) {
    Cell *done = member->done->cell;
    Awaited awaited;
    for (double start = 0;;) {
        if (!holds_up(member, slot, seq, stream->is_inline, &awaited)) {
            const uint64_t ticket = atomic_load(&member->row[TICKET(slot)]);
            if (member->ignored || member->first_seq > seq || cell_value(done) >= ticket) return 0;
            if (member->tracked != stream) {
                if (CALL(member, "track", "O", stream) < 0) return -1;
                REPLACE(member->tracked, Py_NewRef(OBJECT(stream)));
            }
            int outcome =
                timeline_wait_on(member->done, stream, ticket, deadline, check_open, self);
            if (outcome <= REACHED) return outcome;
            awaited = (Awaited){0, 0};
        }
        if (start && (PyErr_CheckSignals() < 0 || check_open(self) < 0)) return -1;
        double span = deadline_left(deadline, awaited.value ? SLICE : EXIT_POLL), time = now();
        if (!span)
            return timed_out(
                deadline,
                PyUnicode_FromFormat(
                    awaited.value ? "receiver %llu to release message %llu (%S)"
                                  : "the process of receiver %llu to exit, with message %llu (%S)",
                    member->number, seq, member));
        if (!start) start = time;
        Py_BEGIN_ALLOW_THREADS
        if (awaited.value)
            cell_sleep(done, awaited.promise ? &done->shared->promised : done->word, awaited.value,
                       span, time - start);
        else nap(span);
        Py_END_ALLOW_THREADS
    }
}

/* Work enqueued on `stream` from now on follows every receiver's work on that message. */
static int await_release(Sending *self, int slot, uint64_t seq, Stream *stream,
                         const Deadline *deadline) {
    PyObject *members = Py_NewRef(self->members);
    ReceiverRow *member;
    int result = 0;
    EACH_MEMBER(member, members)
        if (!result) result = await_member(self, member, slot, seq, stream, deadline);
    Py_DECREF(members);
    return result;
}

static int reads(const ReceiverRow *member, int slot) {
    return !member->ignored && row_reads(member->row, member->done->cell, slot);
}

/* Disconnects any receiver that holds more than `max_held` slots: its row must be damaged. With
 * healthy receivers the ring is full only for a moment, while one of them claims a slot. */
static int expel_hoarders(Sending *self) {
    PyObject *members = Py_NewRef(self->members);
    ReceiverRow *member;
    int result = 0;
    EACH_MEMBER(member, members) {
        int held = 0;
        for (int slot = 0; slot < self->ring.slots; slot++) held += reads(member, slot);
        if (!result && held > self->ring.max_held) result = CALL(self, "disconnect", "O", member);
    }
    Py_DECREF(members);
    return result;
}

static int take_unheld(Sending *self) {
    Ring *ring = &self->ring;
    ReceiverRow *member;
    double stuck = 0;
    for (uint64_t step = (uint64_t)(self->newest_slot + 1);; step++) {
        const int slot = (int)(step % (uint64_t)ring->slots);
        if (step >= 2 * (uint64_t)ring->slots && !slot) {
            Py_BEGIN_ALLOW_THREADS
            sched_yield();
            Py_END_ALLOW_THREADS
            if (!stuck) stuck = now();
            if (PyErr_CheckSignals() < 0 ||
                (now() - stuck > CLAIM_TIME && expel_hoarders(self) < 0))
                return -1;
        }
        if (slot == self->newest_slot) continue;
        atomic_store(&ring->control[SLOT_SEQ + slot], 0);
        int held = 0;
        EACH_MEMBER(member, self->members) held |= reads(member, slot);
        if (!held) return slot;
    }
}

static int switch_to(Sending *self, Stream *stream, const Deadline *deadline) {
    Ring *ring = &self->ring;
    const int pending = self->unpublished || cell_value(ring->filled->cell) < self->published;
    if (memory_track(&ring->memory, stream) < 0 || ring_switch(ring, stream, pending, deadline) < 0)
        return -1;
    self->attempts++;
    self->unpublished = 1;
    return 0;
}

/* The stream of a message that was given up, if it may still be writing the slot. */
static Stream *abandoned(const Sending *self) {
    Stream *stream = self->ring.last_stream;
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

static int check_heard(Sending *self) {
    ReceiverRow *member;
    if (!self->requires_receiver) return 0;
    EACH_MEMBER(member, self->members) {
        const Cell *done = member->done->cell;
        if (!member->ignored && !cell_failure(done) && cell_promised(done) != LEFT) return 0;
    }
    return RAISE(self, "unheard", "");
}

/* A slot that work enqueued on `stream` from now on may overwrite. */
static int acquire(Sending *self, Stream *stream, const Deadline *deadline) {
    Ring *ring = &self->ring;
    if (check_heard(self) < 0 || switch_to(self, stream, deadline) < 0) return -1;
    if (ring->max_held) return take_unheld(self);
    uint64_t previous;
    const int slot = next_slot(self, &previous);
    return await_release(self, slot, previous, stream, deadline) < 0 || check_heard(self) < 0
               ? -1
               : slot;
}

static void ring_bells(Sending *self) {
    ReceiverRow *member;
    EACH_MEMBER(member, self->members)
        if (row_disarm(member->row, self->ring.slots)) eventfd_write(member->bell, 1);
}

/* A receiver that has gone to sleep is woken while its message is still being made. */
static int alert(Sending *self) {
    if (check_open(self) < 0) return -1;
    cell_alert(self->ring.filled->cell);
    ring_bells(self);
    return 0;
}

static PyObject *publish(Sending *self, int slot, Stream *stream, int form, PyObject *body,
                         PyObject *meta, int state) {
    Ring *ring = &self->ring;
    if (check_open(self) < 0 ||
        write_header(slot_header(ring->control, slot), HEADER_ROOM, (uint32_t)form, body, meta) < 0)
        return NULL;
    const uint64_t seq = self->published + 1;
    /* Submitting releases the GIL. If another thread closes meanwhile, END takes this number. */
    if (timeline_submit(ring->filled, stream, seq, state) < 0 || check_open(self) < 0) return NULL;
    if (ring->max_held) {
        self->newest_slot = slot;
        set_newest(ring->control, slot, seq);
    }
    self->published = seq;
    self->unpublished = 0;
    self->sent += form != PART;
    cell_promise(ring->filled->cell, seq);
    ring_bells(self);
    return PyLong_FromUnsignedLongLong(seq);
}

/* What keeps a message from being sent at once, or None. */
static PyObject *sending_blocker(Sending *self, int on_the_cpu) {
    if (check_open(self) < 0) return NULL;
    if (self->ring.turn == this_thread()) {
        RAISE(self, "reentered", "");
        return NULL;
    }
    if (self->ring.turn) return turn_blocker(&self->ring);
    Cell *filled = self->ring.filled->cell;
    /* A copy by the CPU must wait until the last message's stream has written `filled`. */
    if (on_the_cpu && cell_value(filled) < self->published && !cell_failure(filled))
        return blocker(self->ring.filled, self->published, 0);
    uint64_t previous;
    const int slot = next_slot(self, &previous);
    ReceiverRow *member;
    Awaited awaited;
    EACH_MEMBER(member, self->members)
        if (!self->ring.max_held && holds_up(member, slot, previous, on_the_cpu, &awaited))
            return blocker(member->done, awaited.value, awaited.promise);
    Py_RETURN_NONE;
}

static PyObject *py_blocker(PyObject *self, PyObject *on_the_cpu) {
    return sending_blocker((Sending *)self, on_the_cpu == Py_True);
}

/* Unless `patient`, a call gives up where it would wait for another thread, a receiver or an
 * abandoned message. */
static int begin_unless_blocked(Sending *self, const Deadline *deadline, int patient,
                                int on_the_cpu) {
    PyObject *blocked = patient ? Py_NewRef(Py_None) : sending_blocker(self, on_the_cpu);
    Py_XDECREF(blocked);
    if (!blocked) return -1;
    if (blocked != Py_None || (!patient && on_the_cpu && abandoned(self))) return 1;
    return begin(self, deadline);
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

static PyObject *py_acquire(PyObject *self, PyObject *args) {
    PyObject *timeout;
    Stream *stream;
    Deadline deadline;
    if (!PyArg_ParseTuple(args, "O!O", stream_type, &stream, &timeout) ||
        deadline_from(timeout, &deadline))
        return NULL;
    int slot = check_open(self) < 0 ? -1 : acquire((Sending *)self, stream, &deadline);
    return slot < 0 ? NULL : PyLong_FromLong(slot);
}

static PyObject *py_await_release(PyObject *self, PyObject *args) {
    PyObject *timeout;
    Stream *stream;
    Deadline deadline;
    uint64_t seq;
    int slot;
    if (!PyArg_ParseTuple(args, "iO&O!O", &slot, as_u64, &seq, stream_type, &stream, &timeout) ||
        deadline_from(timeout, &deadline) || ring_check_slot((Ring *)self, slot) < 0 ||
        await_release((Sending *)self, slot, seq, stream, &deadline) < 0)
        return NULL;
    Py_RETURN_NONE;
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

static PyObject *copy_and_publish(Sending *self, const Tensors *tensors, PyObject *meta,
                                  const Deadline *deadline) {
    Ring *ring = &self->ring;
    Stream *stream = tensors->route->stream;
    const int slot = acquire(self, stream, deadline);
    if (slot < 0 ||
        tensors_copy(tensors, ring->memory.ptr + (uint64_t)slot * ring->stride, self->retirer) < 0)
        return NULL;
    return publish(self, slot, stream, MESSAGE, tensors->body, meta,
                   tensors->count ? BUSY : MAYBE_IDLE);
}

/* (skeleton, leaves, meta, exchange, timeout, patient) gives the message's number; or False if it
 * is not patient and would wait; or None if it is not the usual message, or does not fit. */
static PyObject *py_send(Sending *self, PyObject *const *args, Py_ssize_t given) {
    Ring *ring = &self->ring;
    PyObject *meta = NULL, *seq = NULL;
    Deadline deadline;
    Tensors tensors;
    if (!expect_arguments(given, 6) || deadline_from(args[4], &deadline) < 0 || alert(self) < 0)
        return NULL;
    retirer_dispose(self->retirer);
    const int usual = tensors_read(&ring->memory, args[0], args[1], args[3], &tensors);
    if (usual <= 0) return usual ? NULL : Py_NewRef(Py_None);
    if (tensors.nbytes > ring->slot_bytes) seq = Py_NewRef(Py_None);
    else meta = encode_meta(args[2], PyBytes_Size(tensors.body), HEADER_ROOM);
    const int on_the_cpu = tensors.route->stream->is_inline;
    const int blocked =
        meta ? begin_unless_blocked(self, &deadline, args[5] == Py_True, on_the_cpu) : -1;
    if (blocked > 0) seq = Py_NewRef(Py_False);
    if (!blocked) {
        seq = copy_and_publish(self, &tensors, meta, &deadline);
        if (seq) self->sent_bytes += tensors.nbytes;
        end_turn(ring);
    }
    Py_XDECREF(meta);
    tensors_clear(&tensors);
    return seq;
}

/* Replaces the receivers; False if a new one would join during a transfer. Python makes one such
 * call at a time. */
static PyObject *py_set_members(PyObject *object, PyObject *members) {
    Sending *self = (Sending *)object;
    ReceiverRow *member;
    if (!expect_type(members, &PyTuple_Type)) return NULL;
    EACH_MEMBER(member, members) {
        if (!expect_type(OBJECT(member), receiver_row_type)) return NULL;
        if (!member->first_seq && self->in_transfer) Py_RETURN_FALSE;
    }
    EACH_MEMBER(member, members)
        if (!member->first_seq) member->first_seq = self->published + 1;
    REPLACE(self->members, Py_NewRef(members));
    Py_RETURN_TRUE;
}

static PyObject *py_end(PyObject *object, PyObject *cleanly) {
    Sending *self = (Sending *)object;
    Ring *ring = &self->ring;
    if (!ring->closed && cleanly == Py_True) {
        atomic_store(&ring->control[END], self->published + 1);
        cell_promise(ring->filled->cell, self->published + 1); /* wakes the receivers */
        ring_bells(self);
    }
    ring->closed = 1;
    cell_interrupt(ring->filled->cell);
    Py_RETURN_NONE;
}

static PyObject *py_ring_bells(PyObject *self, PyObject *unused) {
    ring_bells((Sending *)self);
    Py_RETURN_NONE;
}

/* A slot that the user fills in a `with` block. */
typedef struct {
    PyObject_HEAD
    Sending *sending;
    PyObject *plan; /* ((layout,), (0,), body) */
    PyObject *meta, *timeout, *use;
    Route *route;
    int slot; /* -1 outside the block */
} Reservation;

/* (plan, meta, framework, stream, timeout) */
static PyObject *py_reserve(Sending *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *body =
        expect_arguments(count, 5) && !alert(self) ? PyTuple_GetItem(args[0], 2) : NULL;
    PyObject *meta = body ? encode_meta(args[1], PyBytes_Size(body), HEADER_ROOM) : NULL;
    Route *route = meta ? memory_route(&self->ring.memory, args[2], args[3]) : NULL;
    Reservation *made = route ? (Reservation *)PyType_GenericAlloc(reservation_type, 0) : NULL;
    if (!made) {
        RELEASE(route, meta);
        return NULL;
    }
    made->sending = (Sending *)Py_NewRef(OBJECT(self));
    made->plan = Py_NewRef(args[0]);
    made->meta = meta;
    made->timeout = Py_NewRef(args[4]);
    made->route = route;
    made->slot = -1;
    return OBJECT(made);
}

static PyObject *reservation_enter(PyObject *object, PyObject *unused) {
    Reservation *self = (Reservation *)object;
    Sending *sending = self->sending;
    PyObject *arrays = NULL;
    Deadline deadline;
    if (deadline_from(self->timeout, &deadline) < 0 || begin(sending, &deadline) < 0) return NULL;
    int slot = acquire(sending, self->route->stream, &deadline);
    if (slot >= 0)
        arrays = ring_arrays(&sending->ring, slot, self->route, PyTuple_GetItem(self->plan, 0),
                             PyTuple_GetItem(self->plan, 1), &deadline, &self->use);
    if (arrays) REPLACE(arrays, Py_XNewRef(PyList_GetItem(arrays, 0)));
    if (arrays) self->slot = slot;
    else end_turn(&sending->ring);
    return arrays;
}

static PyObject *reservation_exit(Reservation *self, PyObject *const *args, Py_ssize_t count) {
    const int slot = self->slot;
    if (!expect_arguments(count, 3)) return NULL;
    if (slot < 0) Py_RETURN_NONE;
    self->slot = -1;
    int result = self->use ? CALL(self->use, "rejoin", "") : 0;
    if (!result && args[0] == Py_None)
        result = discard(publish(self->sending, slot, self->route->stream, MESSAGE,
                                 PyTuple_GetItem(self->plan, 2), self->meta, MAYBE_IDLE));
    Sending *sending = self->sending;
    end_turn(&sending->ring);
    if (result < 0) return NULL;
    PyObject *layout = PyTuple_GetItem(PyTuple_GetItem(self->plan, 0), 0);
    if (args[0] == Py_None)
        sending->sent_bytes += PyLong_AsSize_t(PyTuple_GetItem(layout, NBYTES_OF));
    if (sending->last_plan == self->plan && args[0] == Py_None)
        ring_make_ahead(&sending->ring, (slot + 1) % sending->ring.slots, self->route,
                        PyTuple_GetItem(self->plan, 0), PyTuple_GetItem(self->plan, 1));
    REPLACE(sending->last_plan, Py_NewRef(self->plan));
    Py_RETURN_NONE;
}

static void reservation_dealloc(Reservation *self) {
    if (self->slot >= 0) end_turn(&self->sending->ring);
    RELEASE(self->plan, self->meta, self->timeout, self->use, self->route, self->sending);
    free_instance(OBJECT(self));
}

static PyMethodDef reservation_methods[] = {
    {"__enter__", reservation_enter, METH_NOARGS, NULL},
    {"__exit__", FAST(reservation_exit), NULL},
    {0},
};

DEFINE_TYPE(reservation, Reservation, .name = IN_EXT("Reservation"), .dealloc = reservation_dealloc,
            .methods = reservation_methods);

static int sending_init(Sending *self, PyObject *args, PyObject *kwargs) {
    PyObject *fields, *retirer;
    if (!PyArg_ParseTuple(args, "OO!", &fields, retirer_type, &retirer) ||
        ring_init(&self->ring, fields) < 0)
        return -1;
    self->retirer = Py_NewRef(retirer);
    self->newest_slot = -1;
    return (self->members = PyTuple_New(0)) ? 0 : -1;
}

static void sending_dealloc(Sending *self) {
    ring_clear(&self->ring);
    RELEASE(self->members, self->retirer, self->last_plan);
    free_instance(OBJECT(self));
}

static PyMethodDef sending_methods[] = {
    {"turn", py_turn, METH_VARARGS, NULL},
    {"blocker", py_blocker, METH_O, NULL},
    {"abandoned", py_abandoned, METH_NOARGS, NULL},
    {"settle", py_settle, METH_O, NULL},
    {"acquire", py_acquire, METH_VARARGS, NULL},
    {"await_release", py_await_release, METH_VARARGS, NULL},
    {"switch_to", py_switch_to, METH_VARARGS, NULL},
    {"publish", py_publish, METH_VARARGS, NULL},
    {"send", FAST(py_send), NULL},
    {"reserve", FAST(py_reserve), NULL},
    {"set_members", py_set_members, METH_O, NULL},
    {"ring_bells", py_ring_bells, METH_NOARGS, NULL},
    {"end", py_end, METH_O, NULL},
    {0},
};

static PyMemberDef sending_members[] = {
    FIELD(Sending, members, T_OBJECT_EX),
    FIELD(Sending, published, T_ULONGLONG),
    FIELD(Sending, sent, T_ULONGLONG),
    {"sent_bytes", T_ULONGLONG, offsetof(Sending, sent_bytes), 0, NULL},
    {"requires_receiver", T_BOOL, offsetof(Sending, requires_receiver), 0, NULL},
    {"in_transfer", T_BOOL, offsetof(Sending, in_transfer), 0, NULL},
    {0},
};

DEFINE_TYPE(sending, Sending, .name = IN_EXT("Sending"), .init = sending_init,
            .dealloc = sending_dealloc, .methods = sending_methods, .members = sending_members);

static int receiver_row_init(ReceiverRow *self, PyObject *args, PyObject *kwargs) {
    PyObject *done, *kept;
    if (!PyArg_ParseTuple(args, "O&O!O&iO", as_u64, &self->number, timeline_type, &done, as_address,
                          &self->row, &self->bell, &kept))
        return -1;
    REPLACE(self->done, Py_NewRef(done));
    REPLACE(self->kept, Py_NewRef(kept));
    return 0;
}

static void receiver_row_dealloc(ReceiverRow *self) {
    RELEASE(self->done, self->tracked, self->kept);
    free_instance(OBJECT(self));
}

static PyMemberDef receiver_row_members[] = {
    FIELD(ReceiverRow, done, T_OBJECT_EX),
    FIELD(ReceiverRow, number, T_ULONGLONG),
    FIELD(ReceiverRow, first_seq, T_ULONGLONG),
    {"ignored", T_BOOL, offsetof(ReceiverRow, ignored), 0, NULL},
    {0},
};

DEFINE_TYPE(receiver_row, ReceiverRow, .name = IN_EXT("ReceiverRow"), .init = receiver_row_init,
            .dealloc = receiver_row_dealloc, .members = receiver_row_members);
