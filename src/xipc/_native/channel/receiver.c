/* A receiver's end of a ring: waiting for a slot, and taking it. See core/ring.h.
 *
 * A thread has the turn only while it takes a slot, or for a transfer; it sleeps without it. */
#include "arrays/tree.h"
#include "channel/message.h"
#include "channel/turn.h"
#include "core/clock.h"
#include "core/watch.h"

static int check_connected(void *object) {
    Receiving *self = object;
    if (self->ring.closed) return RAISE(self, "closed_error", "");
    if (ring_check_fork(&self->ring) < 0) return -1;
    return cell_failure(self->done->cell) == OWNER_CLOSED ? RAISE(self, "disconnected", "") : 0;
}

/* Finding the next slot. */

typedef struct {
    int slot;
    uint64_t seq;
    Head head;
    /* If there is none yet, what to wait for: */
    Timeline *timeline;
    uint64_t value;
    int promise;
} Next;

static int await(Next *next, Timeline *timeline, uint64_t value, int promise) {
    next->timeline = timeline;
    next->value = value;
    next->promise = promise;
    return 0;
}

static int found(Receiving *self, Next *next, int slot, uint64_t seq) {
    next->slot = slot;
    next->seq = seq;
    memcpy(&next->head, slot_header(self->ring.control, slot), sizeof next->head);
    return 1;
}

/* Whether waiting would deadlock, as the caller itself holds the slots that must be released. */
static int holds_up_itself(const Receiving *self, uint64_t task) {
    const Ring *ring = &self->ring;
    const int first = ring->max_held ? 0 : (int)((self->next_seq - 1) % (uint64_t)ring->slots);
    int own = 0;
    for (int index = first;
         self->count[TAKEN] && index < (ring->max_held ? ring->slots : first + 1); index++) {
        const Slot *slot = &self->slot[index];
        own += slot->state == TAKEN && slot->thread == this_thread() &&
               (!task || !slot->task || slot->task == task);
    }
    return own >= (ring->max_held ? ring->max_held : 1);
}

/* 1 if something has come. Under `latest`, the caller then finds its slot with `claim_newest`. */
static int look(Receiving *self, Next *next) {
    Ring *ring = &self->ring;
    Cell *filled = ring->filled->cell, *done = self->done->cell;
    /* The failure is read first, so that a message sent just before it is still seen. */
    const unsigned failed = cell_failure(filled);
    const uint64_t promised = cell_promised(filled), end = atomic_load(&ring->control[END]),
                   seq = self->next_seq;
    if (check_connected(self) < 0) return -1;
    const int returned = oldest_slot(self, RETURNED);
    if (returned >= 0) {
        const uint64_t again = self->slot[returned].seq;
        return failed && cell_value(filled) < again ? RAISE(self, "lost", "K", again)
                                                    : found(self, next, returned, again);
    }
    if (end && seq >= end) return RAISE(self, "ended", "");
    if (failed && (promised < seq || cell_value(filled) < seq))
        return RAISE(self, "lost", "K", seq);
    if (promised < seq) return await(next, ring->filled, seq, 1);
    if (!ring->max_held) {
        const int slot = (int)((seq - 1) % (uint64_t)ring->slots);
        /* A sender that has stopped waiting for this side may fill a slot that is still held. */
        if (self->slot[slot].state != FREE)
            return await(next, self->done, cell_promised(done) + 1, 1);
        return found(self, next, slot, seq);
    }
    /* Unfinished releases count against `max_held`, unless `done` has failed: the sender has then
     * gone, and overwrites nothing. */
    const uint64_t finished = cell_value(done);
    if (self->tickets + (uint64_t)slots_held(self) >= finished + (uint64_t)ring->max_held &&
        !cell_failure(done))
        return await(next, self->done, finished + 1, 0);
    next->slot = -1;
    next->head.form = MESSAGE;
    return 1;
}

static int claim_newest(Receiving *self, Next *next) {
    Ring *ring = &self->ring;
    for (uint64_t tried = UINT64_MAX, newest;
         (newest = atomic_load(&ring->control[NEWEST])) != tried; tried = newest) {
        const uint64_t seq = newest >> SLOT_BITS, slot = newest & (MAX_SLOTS - 1);
        if (slot >= (uint64_t)ring->slots || seq < self->next_seq || self->slot[slot].state != FREE)
            break;
        if (row_claim(self->row, ring->control, (int)slot, seq))
            return found(self, next, (int)slot, seq);
    }
    return MALFORMED("a channel's newest message is in no slot");
}

static void hold(Receiving *self, const Next *next, Stream *stream, uint64_t task) {
    Slot *slot = &self->slot[next->slot];
    if (slot->state == FREE) {
        self->dropped += next->seq - self->next_seq;
        self->next_seq = next->seq + 1;
    }
    set_slot_state(self, next->slot, TAKEN);
    self->holds_parts |= next->head.form != MESSAGE;
    slot->seq = next->seq;
    slot->form = (int)next->head.form;
    slot->thread = this_thread();
    slot->task = task;
    REPLACE(slot->stream, Py_NewRef(OBJECT(stream)));
}

/* Lets go of what earlier calls left: slots that are due, and the parts of a transfer given up. */
static int tidy(Receiving *self) {
    for (int index = 0, left = self->count[TAKEN]; self->holds_parts && left; index++) {
        if (self->slot[index].state != TAKEN) continue;
        if (self->slot[index].form != MESSAGE) set_slot_state(self, index, DUE);
        left--;
    }
    self->holds_parts = 0;
    return self->count[DUE] && !self->releasing ? release_due(self, -1) : 0;
}

/* Like `look`, but it passes over the rest of a transfer that was given up, unread. */
static int look_for_a_start(Receiving *self, Next *next, Stream *stream) {
    int result = tidy(self);
    while (!result && (result = look(self, next)) > 0 && next->head.form == PART &&
           !self->ring.max_held) {
        hold(self, next, stream, 0);
        result = release_slot(self, next->slot, next->seq);
    }
    return result;
}

static int sleep_on(Receiving *self, const Next *next, const Deadline *deadline, double *start) {
    const double span = deadline_left(deadline, SLICE), time = now();
    if (!span) return timed_out(deadline, ASK(self, "awaited", "Ki", self->next_seq, 0));
    if (!*start) *start = time;
    Cell *cell = next->timeline->cell;
    Py_BEGIN_ALLOW_THREADS
    cell_sleep(cell, next->promise ? &cell->shared->promised : cell->word, next->value, span,
               time - *start);
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals();
}

/* Makes `stream` wait until the slot is filled. If that fails, the slot is put back. */
static int await_filling(Receiving *self, const Next *next, Stream *stream,
                         const Deadline *deadline) {
    Timeline *filled = self->ring.filled;
    int outcome = REACHED;
    if (cell_value(filled->cell) < next->seq)
        outcome = timeline_wait_on(filled, stream, next->seq, deadline, check_connected, self);
    if (outcome == REACHED) return 0;
    put_back_slot(self, next->slot, next->seq);
    if (outcome == FAILED) return RAISE(self, "lost", "K", next->seq);
    return outcome < 0 ? -1 : timed_out(deadline, ASK(self, "awaited", "Ki", next->seq, 1));
}

static const char *body_of(const Receiving *self, const Next *next) {
    return slot_header(self->ring.control, next->slot) + sizeof next->head;
}

/* (layouts, offsets, skeleton) */
static PyObject *contents_of(Receiving *self, const Next *next) {
    self->last_slot = next->slot;
    return decode_body(&self->last, body_of(self, next), next->head.body, self->ring.slot_bytes);
}

static int fill_in(Message *message, const Next *next, const Route *route,
                   const Deadline *deadline) {
    Receiving *self = message->receiving;
    PyObject *contents = check_head(&next->head, HEADER_ROOM) < 0 ? NULL : contents_of(self, next),
             *arrays = NULL, *use = NULL;
    if (contents)
        arrays = ring_arrays(&self->ring, next->slot, route, PyTuple_GetItem(contents, 0),
                             PyTuple_GetItem(contents, 1), deadline, &use);
    Slot *slot = &self->slot[next->slot];
    if (slot->state == TAKEN) REPLACE(slot->use, use);
    else Py_XDECREF(use); /* another thread closed the receiver meanwhile */
    if (arrays && slot->state == TAKEN && route->exchange != Py_None) {
        REPLACE(slot->exchange, Py_NewRef(route->exchange));
        REPLACE(slot->tensors, Py_NewRef(arrays));
    }
    if (arrays) message->data = tree_rebuild(PyTuple_GetItem(contents, 2), arrays);
    RELEASE(arrays, contents);
    if (!message->data) return -1;
    message->meta = decode_meta(body_of(self, next) + next->head.body, next->head.meta);
    return !message->meta ? -1 : self->ring.closed ? check_connected(self) : 0;
}

/* After a failed receive: a damaged message is released, since a retry would fail too. Any other is
 * put back for the next receive. */
static void after_failure(Receiving *self, const Next *next) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *damaged = ASK(self, "is_damage", "O", type);
    if (damaged != Py_True) put_back_slot(self, next->slot, next->seq);
    else release_slot(self, next->slot, next->seq);
    Py_XDECREF(damaged);
    PyErr_Restore(type, error, traceback);
}

static PyObject *deliver(Receiving *self, const Next *next, const Route *route,
                         const Deadline *deadline, uint64_t task) {
    /* Making GPU tensors reads no data, so it goes first: the slot may be filled by then. */
    const int tensors_first =
        memory_makes_tensors(&self->ring.memory, route) && !self->ring.memory.on_host;
    hold(self, next, route->stream, task);
    if (!tensors_first && await_filling(self, next, route->stream, deadline) < 0) return NULL;
    Message *message = (Message *)PyType_GenericAlloc(message_type, 0);
    if (message) {
        message->receiving = (Receiving *)Py_NewRef(OBJECT(self));
        message->slot = next->slot;
        message->seq = next->seq;
        message->seen = 1;
        if (!fill_in(message, next, route, deadline) &&
            !(tensors_first && await_filling(self, next, route->stream, deadline))) {
            message->seen = 0;
            return OBJECT(message);
        }
    }
    after_failure(self, next);
    Py_XDECREF(OBJECT(message));
    return NULL;
}

/* 1 if the next thing is a message, which under `latest` is then claimed. It needs the turn. */
static int find_message(Receiving *self, Next *next, Stream *stream, uint64_t task) {
    if (self->paused) return RAISE(self, "wrong_form", "i", BEGIN);
    if (memory_track(&self->ring.memory, stream) < 0 || tidy(self) < 0) return -1;
    if (!self->count[RETURNED] && holds_up_itself(self, task))
        return check_connected(self) < 0 ? -1
                                         : RAISE(self, "holds_too_many", "i", slots_held(self));
    int result = look_for_a_start(self, next, stream);
    if (result > 0 && next->slot < 0) result = claim_newest(self, next);
    if (result <= 0 || next->head.form == MESSAGE) return result;
    if (!self->ring.max_held) return RAISE(self, "wrong_form", "I", next->head.form);
    hold(self, next, stream, task);
    return release_slot(self, next->slot, next->seq) < 0
               ? -1
               : MALFORMED("a message of form %u", next->head.form);
}

/* (framework, timeout, stream, task). With a task, the answer is what to wait for, instead of a
 * sleep: the arguments of a Watch. */
static PyObject *py_recv(Receiving *self, PyObject *const *args, Py_ssize_t count) {
    Ring *ring = &self->ring;
    PyObject *answer = NULL;
    Deadline deadline;
    Route *route;
    uint64_t task;
    if (!expect_arguments(count, 4) || !as_u64(args[3], &task) || check_connected(self) < 0 ||
        deadline_from(args[1], &deadline) < 0 ||
        !(route = memory_route(&ring->memory, args[0], args[2])))
        return NULL;
    const int on_the_cpu =
        ring->filled->host_waits ||
        (ring->memory.on_host && (route->maker != Py_None || route->stream->is_inline));
    for (double start = 0;;) {
        Next next;
        if (task && ring->turn) {
            answer = turn_blocker(ring);
            break;
        }
        if (take_turn(ring, &deadline, check_connected) < 0) break;
        int result = find_message(self, &next, route->stream, task);
        Cell *filled = ring->filled->cell;
        if (result > 0 && task && on_the_cpu && cell_value(filled) < next.seq &&
            !cell_failure(filled)) {
            /* The slot is kept during the wait. Under `latest`, each retry would else turn to a
             * newer message, which is unfinished too. */
            hold(self, &next, route->stream, task);
            set_slot_state(self, next.slot, RETURNED);
            result = await(&next, ring->filled, next.seq, 0);
        }
        if (result > 0) answer = deliver(self, &next, route, &deadline, task);
        end_turn(ring);
        if (!result && self->last.repeated) {
            PyObject *contents = Py_NewRef(self->last.contents);
            ring_make_ahead(ring, (self->last_slot + 1) % ring->slots, route,
                            PyTuple_GetItem(contents, 0), PyTuple_GetItem(contents, 1));
            Py_DECREF(contents);
        }
        if (!result && task) answer = blocker(next.timeline, next.value, next.promise);
        if (result || task || sleep_on(self, &next, &deadline, &start) < 0) break;
    }
    Py_DECREF(OBJECT(route));
    return answer;
}

/* The form of what comes next, or else what to wait for. No message is consumed. */
static PyObject *py_peek(PyObject *object, PyObject *argument) {
    Receiving *self = (Receiving *)object;
    Ring *ring = &self->ring;
    static const Deadline at_once = {0, 0};
    Next next;
    if (!expect_type(argument, stream_type) || check_connected(self) < 0) return NULL;
    if (ring->turn == this_thread()) { /* inside a transfer, whose parts must stay */
        const uint64_t promised = cell_promised(ring->filled->cell),
                       end = atomic_load(&ring->control[END]);
        uint64_t seq = self->next_seq;
        for (; seq <= promised && seq != end && seq - self->next_seq < (uint64_t)ring->slots; seq++)
            if (found(self, &next, (int)((seq - 1) % (uint64_t)ring->slots), seq) &&
                next.head.form != PART)
                return PyLong_FromUnsignedLong(next.head.form);
        if (seq == end) {
            RAISE(self, "ended", "");
            return NULL;
        }
        if (cell_failure(ring->filled->cell)) {
            RAISE(self, "lost", "K", seq);
            return NULL;
        }
        ring->turn_wanted = 1;
        return blocker(ring->filled, seq, 1);
    }
    if (ring->turn) return turn_blocker(ring);
    if (self->paused) return PyLong_FromLong(BEGIN);
    if (take_turn(ring, &at_once, check_connected) < 0) return NULL;
    int result = look_for_a_start(self, &next,
                                  ring->memory.tracked ? ring->memory.tracked : (Stream *)argument);
    end_turn(ring);
    return result < 0 ? NULL
           : result   ? PyLong_FromUnsignedLong(next.head.form)
                      : blocker(next.timeline, next.value, next.promise);
}

/* A transfer's steps, which Python takes one by one. */

/* Waits until a transfer is next, and gives the turn for the whole of it. */
static PyObject *py_begin_transfer(PyObject *object, PyObject *args) {
    Receiving *self = (Receiving *)object;
    Ring *ring = &self->ring;
    PyObject *timeout;
    Stream *stream;
    Deadline deadline;
    if (!PyArg_ParseTuple(args, "O!O", stream_type, &stream, &timeout) ||
        deadline_from(timeout, &deadline))
        return NULL;
    for (double start = 0;;) {
        Next next;
        if (check_connected(self) < 0 || take_turn(ring, &deadline, check_connected) < 0)
            return NULL;
        int result = memory_track(&ring->memory, stream) < 0 ? -1 : tidy(self);
        for (int index = 0; !result && index < ring->slots; index++)
            if (self->slot[index].state == TAKEN && self->slot[index].thread == this_thread())
                result = RAISE(self, "needs_every_slot", "");
        if (!result && self->paused) {
            next.head.form = BEGIN;
            result = 1;
        }
        if (!result) result = look_for_a_start(self, &next, stream);
        if (result > 0 && next.head.form != BEGIN)
            result = RAISE(self, "wrong_form", "I", next.head.form);
        if (result > 0) return turn_object(ring);
        end_turn(ring);
        if (result < 0 || sleep_on(self, &next, &deadline, &start) < 0) return NULL;
    }
}

/* Takes the next slot if it has that form: (slot, seq, body, meta). None if the sender gave up. */
static PyObject *py_take_part(PyObject *object, PyObject *args) {
    Receiving *self = (Receiving *)object;
    PyObject *timeout;
    Stream *stream;
    Deadline deadline;
    Next next;
    unsigned form;
    int result;
    if (!PyArg_ParseTuple(args, "IO!O", &form, stream_type, &stream, &timeout) ||
        deadline_from(timeout, &deadline))
        return NULL;
    for (double start = 0; !(result = look(self, &next));) {
        if (atomic_load(&self->ring.control[ABORTED]) == self->next_seq - 1) Py_RETURN_NONE;
        if (sleep_on(self, &next, &deadline, &start) < 0) return NULL;
    }
    if (result < 0) return NULL;
    if (next.slot < 0 || next.head.form != form) Py_RETURN_NONE;
    hold(self, &next, stream, 0);
    if (check_head(&next.head, HEADER_ROOM) < 0 ||
        await_filling(self, &next, stream, &deadline) < 0)
        return NULL;
    const char *body = body_of(self, &next);
    return Py_BuildValue("iKy#y#", next.slot, next.seq, body, (Py_ssize_t)next.head.body,
                         body + next.head.body, (Py_ssize_t)next.head.meta);
}

static PyObject *py_release(PyObject *object, PyObject *args) {
    Receiving *self = (Receiving *)object;
    uint64_t seq;
    int slot;
    if (!PyArg_ParseTuple(args, "iO&", &slot, as_u64, &seq) ||
        ring_check_slot(&self->ring, slot) < 0)
        return NULL;
    return self->ring.born == forks && release_slot(self, slot, seq) < 0 ? NULL
                                                                         : Py_NewRef(Py_None);
}

static PyObject *py_release_parts(PyObject *self, PyObject *unused) {
    return ((Ring *)self)->born == forks && tidy((Receiving *)self) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Undoes a receive that failed; `message` is the one it made, if any. Under `latest`, a slot that
 * it claimed while waiting is freed too, or a later receive would get that in place of the
 * newest. */
static PyObject *py_put_back(PyObject *object, PyObject *message) {
    Receiving *self = (Receiving *)object;
    if (Py_TYPE(message) == message_type)
        put_back_slot(self, ((Message *)message)->slot, ((Message *)message)->seq);
    const int claimed = self->ring.max_held ? oldest_slot(self, RETURNED) : -1;
    if (claimed >= 0) {
        set_slot_state(self, claimed, TAKEN);
        put_back_slot(self, claimed, self->slot[claimed].seq);
    }
    Py_RETURN_NONE;
}

static PyObject *py_set_use(PyObject *object, PyObject *args) {
    Receiving *self = (Receiving *)object;
    PyObject *use;
    int slot;
    if (!PyArg_ParseTuple(args, "iO", &slot, &use) || ring_check_slot(&self->ring, slot) < 0)
        return NULL;
    if (self->slot[slot].state == TAKEN) REPLACE(self->slot[slot].use, Py_NewRef(use));
    Py_RETURN_NONE;
}

static PyObject *py_check_connected(PyObject *self, PyObject *unused) {
    return check_connected(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_leave(PyObject *object, PyObject *unused) {
    Receiving *self = (Receiving *)object;
    self->ring.closed = 1;
    for (int slot = 0; slot < self->ring.slots; slot++)
        if (self->slot[slot].state != FREE) set_slot_state(self, slot, DUE);
    cell_interrupt(self->ring.filled->cell);
    return release_due(self, -1) < 0 ? NULL : Py_NewRef(Py_None);
}

static int receiving_init(Receiving *self, PyObject *args, PyObject *kwargs) {
    PyObject *fields, *done;
    if (!PyArg_ParseTuple(args, "OO!O&O&", &fields, timeline_type, &done, as_address, &self->row,
                          as_u64, &self->next_seq) ||
        ring_init(&self->ring, fields) < 0)
        return -1;
    self->done = (Timeline *)Py_NewRef(done);
    self->count[FREE] = self->ring.slots;
    self->slot = calloc((size_t)self->ring.slots, sizeof *self->slot);
    return self->slot ? 0 : discard(PyErr_NoMemory());
}

/* Only a slot's tensors can lead back to this object, by attributes that the user sets on them. */
static int receiving_traverse(Receiving *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(OBJECT(self)));
    for (int slot = 0; self->slot && slot < self->ring.slots; slot++)
        Py_VISIT(self->slot[slot].tensors);
    return 0;
}

static void receiving_dealloc(Receiving *self) {
    PyObject_GC_UnTrack(self);
    for (int slot = 0; self->slot && slot < self->ring.slots; slot++) free_slot(self, slot);
    free(self->slot);
    ring_clear(&self->ring);
    RELEASE(self->done, self->last.encoded, self->last.contents);
    free_instance(OBJECT(self));
}

static PyMethodDef receiving_methods[] = {
    {"recv", FAST(py_recv), NULL},
    {"peek", py_peek, METH_O, NULL},
    {"begin_transfer", py_begin_transfer, METH_VARARGS, NULL},
    {"take_part", py_take_part, METH_VARARGS, NULL},
    {"release", py_release, METH_VARARGS, NULL},
    {"release_parts", py_release_parts, METH_NOARGS, NULL},
    {"put_back", py_put_back, METH_O, NULL},
    {"set_use", py_set_use, METH_VARARGS, NULL},
    {"check_connected", py_check_connected, METH_NOARGS, NULL},
    {"release_all", py_leave, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef receiving_members[] = {
    FIELD(Receiving, next_seq, T_ULONGLONG),
    FIELD(Receiving, dropped, T_ULONGLONG),
    {"closed", T_BOOL, offsetof(Receiving, ring.closed), READONLY, NULL},
    {"paused", T_BOOL, offsetof(Receiving, paused), 0, NULL},
    {0},
};

DEFINE_TYPE(receiving, Receiving, .name = IN_EXT("Receiving"), .init = receiving_init,
            .dealloc = receiving_dealloc, .methods = receiving_methods,
            .members = receiving_members, .traverse = receiving_traverse);
