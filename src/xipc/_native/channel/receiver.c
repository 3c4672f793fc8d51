/* A receiver's end of a channel: handing its messages out, in place or as copies.
 *
 * A thread has the turn only while it takes a slot, or for a transfer; it sleeps without it. */
#include "arrays/layout.h"
#include "arrays/tree.h"
#include "channel/finding.h"
#include "channel/message.h"
#include "channel/turn.h"
#include "core/clock.h"
#include "core/watch.h"
#include "sync/ranges.h"

#define MOST_KEPT_SLOTS 8      /* slots that a receiver keeps before it turns to copies */
#define MOST_KEPT_UNCOPIED 512 /* and before it refuses, if it never copies */
#define FEW_KEPT 2             /* from here on, a message is copied if it would waste its slot */
#define WASTEFUL 4             /* by taking less than this part of it */

/* One call. */
typedef struct {
    Receiving *self;
    Route *route;
    Deadline deadline;
    uint64_t task; /* not 0 in an event loop, where no step may sleep */
    uint32_t form; /* that it is for */
} Call;

static PyObject *awaited(void *call) { return ASK(((Call *)call)->self, "awaited", ""); }

static int end_part(Receiving *self, int in_a_call) {
    Holding *part = self->part;
    self->part = NULL;
    const int result = part ? end_slot(self, self->part_slot, part, in_a_call) : 0;
    Py_XDECREF(OBJECT(part));
    return result;
}

/* Lets go of what earlier calls left: the part of a transfer, and slots that are due. */
static int tidy(Receiving *self) { return end_part(self, 1) < 0 ? -1 : return_due(self); }

/* Raises if waiting would deadlock, as the caller itself holds the messages that must end first. */
static int check_not_held_up(Receiving *self, uint64_t task) {
    const int most = self->backlog ? self->ring.max_held : self->ring.slots;
    int own = 0;
    for (int index = 0; self->count[IN_HAND] >= most && index < self->slot_extent; index++) {
        const Slot *slot = &self->slot[index];
        own += slot->state == IN_HAND && slot->thread == this_thread() &&
               (!task || !slot->task || slot->task == task);
    }
    return own < most ? 0 : RAISE(self, "holds_too_many", "i", own);
}

/* As `look`, but the message's slot must be mapped too. */
static PyObject *look_and_map(Call *call, Next *next, int a_start) {
    Receiving *self = call->self;
    Ring *ring = &self->ring;
    for (uint64_t asked = 0;; asked = next->seq) {
        PyObject *answer = look(self, next, a_start);
        if (is_blocked(answer) && next->slot < 0 && check_not_held_up(self, call->task) < 0)
            Py_CLEAR(answer);
        if (answer != Py_None) return answer;
        const SlotPlace *place = &ring->places[next->slot];
        if (place->memory &&
            place->segment == atomic_load(&ring->control->slots[next->slot].segment))
            return answer;
        Py_DECREF(answer);
        if (asked == next->seq) return raising(MALFORMED("a channel's message is in no segment"));
        PyObject *blockers = ring_await_change(ring);
        PyObject *mapped = blockers ? ASK(self, "map_segments", "i", !call->task) : NULL;
        Py_XDECREF(mapped);
        if (mapped == Py_False) return blockers;
        Py_XDECREF(blockers);
        if (!mapped) return NULL;
    }
}

/* Whether `nbytes` of a slot that is in hand are lent where they lie. */
static int lends_in_place(Receiving *self, int index, uint64_t nbytes) {
    Ring *ring = &self->ring;
    Slot *slot = &self->slot[index];
    const int kept = self->count[OUTLIVED], starved = kept && atomic_load(&ring->control->starved);
    if (self->copies == NEVER &&
        (kept >= MOST_KEPT_UNCOPIED || (kept >= MOST_KEPT_SLOTS && starved)))
        return RAISE(self, "keeps_too_many", "i", kept);
    const int to_write = self->copies == IF_NEEDED && kept < MOST_KEPT_SLOTS && !starved &&
                         (kept < FEW_KEPT || nbytes >= ring->places[index].nbytes / WASTEFUL);
    if (slot->lent == UNLENT)
        slot->lent = borrow_slot(ring->control, index, to_write ? TO_ONE : TO_MANY);
    return self->copies == NEVER || (to_write && slot->lent == TO_ONE);
}

/* How far into their slot the arrays reach. The decoder has checked these numbers. */
static uint64_t extent_of(PyObject *layouts, PyObject *offsets) {
    uint64_t extent = 0;
    for (Py_ssize_t i = 0; i < PyTuple_Size(layouts); i++) {
        const uint64_t end =
            PyLong_AsSize_t(PyTuple_GetItem(offsets, i)) +
            PyLong_AsSize_t(PyTuple_GetItem(PyTuple_GetItem(layouts, i), NBYTES_OF));
        if (end > extent) extent = end;
    }
    return extent;
}

static PyObject *arrays_of(Call *call, Message *message, PyObject *layouts, PyObject *offsets) {
    Receiving *self = call->self;
    Route *route = call->route;
    const uint64_t nbytes = extent_of(layouts, offsets);
    const int in_place = lends_in_place(self, message->slot, nbytes);
    self->last_slot = in_place > 0 ? message->slot : -1;
    if (in_place < 0) return NULL;
    PyObject *ready = NULL;
    if (in_place)
        ready = ring_take_ahead(&self->ring, message->slot, route, layouts, &message->holding);
    if (!ready) message->holding = ring_holding(&self->ring, message->slot, route->stream);
    if (!message->holding) return NULL;
    if (nbytes < message->holding->nbytes) message->holding->nbytes = nbytes;
    if (ready) return ready;
    if (in_place) return make_arrays(message->holding, route, layouts, offsets, &call->deadline);
    const uint64_t ptr = message->holding->memory->ptr + message->holding->offset;
    PyObject *copy = ASK(self, "copy_out", "OKKO", message->holding->memory->storage, ptr, nbytes,
                         route->stream);
    PyObject *arrays = copy && expect_type(copy, holding_type)
                           ? make_arrays((Holding *)copy, route, layouts, offsets, &call->deadline)
                           : NULL;
    Py_XDECREF(copy);
    return arrays;
}

static int fill_in(Call *call, Message *message, const SlotPlace *place) {
    Receiving *self = call->self;
    const char *body = place->header + sizeof(Head);
    Head head;
    memcpy(&head, place->header, sizeof head);
    if (check_head(&head, HEADER_ROOM) < 0) return -1;
    PyObject *contents = decode_body(&self->last, body, head.body, place->nbytes);
    PyObject *arrays = contents ? arrays_of(call, message, PyTuple_GetItem(contents, 0),
                                            PyTuple_GetItem(contents, 1))
                                : NULL;
    if (arrays) message->data = tree_rebuild(PyTuple_GetItem(contents, 2), arrays);
    RELEASE(arrays, contents);
    if (message->data) message->meta = decode_meta(body + head.body, head.meta);
    return !message->meta ? -1 : self->ring.closed ? check_connected(self) : 0;
}

/* After a failed receive: a damaged message is given back, since a retry would fail too. Any other
 * is left for the next receive. Nobody has its arrays, so no stream is waited for. */
static void after_failure(Receiving *self, int slot) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *damaged = ASK(self, "is_damage", "O", type);
    if (damaged == Py_True || self->ring.closed) return_slot(self, slot);
    else set_slot_state(self, slot, CLAIMED);
    Py_XDECREF(damaged);
    PyErr_Restore(type, error, traceback);
}

static PyObject *deliver(Call *call, const Next *next) {
    Receiving *self = call->self;
    const SlotPlace place = self->ring.places[next->slot];
    Py_XINCREF(place.kept);
    Message *message = (Message *)PyType_GenericAlloc(message_type, 0);
    if (message && take(self, next, call->task) < 0) Py_CLEAR(message);
    if (message) {
        message->slot = next->slot;
        message->seq = next->seq;
        message->epoch = self->epoch;
        message->time = self->slot[next->slot].sent_at;
        if (fill_in(call, message, &place) < 0) {
            Py_CLEAR(message);
            after_failure(self, next->slot);
        }
    }
    if (message) message->receiving = (Receiving *)Py_NewRef(OBJECT(self));
    Py_XDECREF(place.kept);
    return OBJECT(message);
}

static int make_ahead(Call *call, const Next *next) {
    Receiving *self = call->self;
    if (!self->last.repeated || self->last_slot < 0) return 0;
    int slot = next->slot < 0 ? ring_next_slot(&self->ring, self->last_slot) : next->slot;
    for (int tries = FEW_KEPT; tries && self->slot[slot].state == OUTLIVED; tries--)
        slot = ring_next_slot(&self->ring, slot);
    if (self->ring.places[slot].nbytes < self->last.nbytes) return 0;
    PyObject *contents = Py_NewRef(self->last.contents);
    const int result = ring_make_ahead(&self->ring, slot, call->route, PyTuple_GetItem(contents, 0),
                                       PyTuple_GetItem(contents, 1));
    Py_DECREF(contents);
    return result;
}

/* A message; for a transfer, the turn for the whole of it; or the blockers. */
static PyObject *start(void *argument) {
    Call *call = argument;
    Receiving *self = call->self;
    Ring *ring = &self->ring;
    Next next = {-1, 0, BEGIN};
    const int likely = ring->ahead.slot;
    prefetch_slot(ring->control, likely, self->next_seq, ring->places[likely].header);
    if (check_connected(self) < 0) return NULL;
    if (call->task && ring->turn) return turn_blockers(ring);
    if (take_turn(ring, &call->deadline, check_connected) < 0) return NULL;
    PyObject *answer = NULL;
    if (!memory_track(&ring->memory, call->route->stream) && !tidy(self))
        answer = self->paused ? Py_NewRef(Py_None) : look_and_map(call, &next, 1);
    if (answer == Py_None) {
        Py_CLEAR(answer);
        if (next.form != call->form) RAISE(self, "wrong_form", "I", next.form);
        else if (call->form == BEGIN) return turn_object(ring);
        else answer = deliver(call, &next);
    }
    end_turn(ring);
    if (is_blocked(answer) && call->form == MESSAGE && make_ahead(call, &next) < 0)
        Py_CLEAR(answer);
    return answer;
}

/* (framework, timeout, stream) */
static PyObject *py_recv(Receiving *self, PyObject *const *args, Py_ssize_t count) {
    Call call = {.self = self, .form = MESSAGE};
    if (!expect_arguments(count, 3) || check_connected(self) < 0 ||
        deadline_from(args[1], &call.deadline) < 0 ||
        !(call.route = memory_route(&self->ring.memory, args[0], args[2])))
        return NULL;
    PyObject *range = range_open("xipc.recv");
    PyObject *message = until(start, awaited, &call, &call.deadline);
    range_close(range);
    Py_DECREF(OBJECT(call.route));
    return message;
}

/* (route, timeout, number) */
static int read_call(Receiving *self, PyObject *args, Call *call, uint64_t *number) {
    PyObject *timeout;
    *call = (Call){.self = self};
    if (!PyArg_ParseTuple(args, "O!O|O&", route_type, &call->route, &timeout, as_u64, number))
        return -1;
    return deadline_from(timeout, &call->deadline);
}

static PyObject *py_try_recv(PyObject *self, PyObject *args) {
    Call call;
    if (read_call((Receiving *)self, args, &call, &call.task) < 0) return NULL;
    call.form = MESSAGE;
    return start(&call);
}

static PyObject *py_route(Receiving *self, PyObject *const *args, Py_ssize_t count) {
    return expect_arguments(count, 2) ? OBJECT(memory_route(&self->ring.memory, args[0], args[1]))
                                      : NULL;
}

/* Inside a transfer, whose parts must stay: what comes after it. */
static PyObject *peek_past_parts(Receiving *self) {
    Ring *ring = &self->ring;
    Cell *filled = ring->filled->cell;
    const unsigned failed = cell_failure(filled);
    const uint64_t promised = cell_promised(filled), end = end_of(self);
    uint64_t seq = self->next_seq;
    for (int slot; seq <= promised && seq != end && (slot = slot_of(ring->control, seq)) >= 0;
         seq++) {
        const uint32_t form = atomic_load(&ring->control->slots[slot].form);
        if (form != PART && cell_value(filled) >= seq) return PyLong_FromUnsignedLong(form);
        if (form != PART) break;
    }
    if (seq == end) return raising(RAISE(self, "ended", ""));
    if (failed) return raising(RAISE(self, "lost", "K", seq));
    return Py_BuildValue("[(OKi)]", ring->filled->cell_object, seq,
                         seq <= promised ? STREAM_WORD : PROMISE);
}

/* The form of what comes next, or else the blockers. No message is consumed. */
static PyObject *py_peek(PyObject *object, PyObject *unused) {
    Receiving *self = (Receiving *)object;
    Ring *ring = &self->ring;
    static const Deadline at_once = {0, 0};
    Next next;
    if (check_connected(self) < 0) return NULL;
    if (ring->turn == this_thread()) return peek_past_parts(self);
    if (ring->turn) return turn_blockers(ring);
    if (self->paused) return PyLong_FromLong(BEGIN);
    if (take_turn(ring, &at_once, check_connected) < 0) return NULL;
    PyObject *answer = tidy(self) < 0 ? NULL : look(self, &next, 1);
    end_turn(ring);
    if (answer == Py_None) REPLACE(answer, PyLong_FromUnsignedLong(next.form));
    return answer;
}

/* A transfer's steps, which Python takes one by one. */

static PyObject *py_begin_transfer(PyObject *self, PyObject *args) {
    Call call;
    uint64_t unused;
    if (read_call((Receiving *)self, args, &call, &unused) < 0) return NULL;
    call.form = BEGIN;
    return until(start, awaited, &call, &call.deadline);
}

/* (seq, holding, body, meta). Python decodes the last two. */
static PyObject *deliver_part(Call *call, const Next *next) {
    Receiving *self = call->self;
    if (take(self, next, 0) < 0) return NULL;
    if (!(self->part = ring_holding(&self->ring, next->slot, call->route->stream))) {
        return_slot(self, next->slot);
        return NULL;
    }
    const char *header = self->ring.places[self->part_slot = next->slot].header;
    const char *body = header + sizeof(Head);
    Head head;
    memcpy(&head, header, sizeof head);
    if (check_head(&head, HEADER_ROOM) < 0) return NULL;
    return Py_BuildValue("KOy#y#", next->seq, self->part, body, (Py_ssize_t)head.body,
                         body + head.body, (Py_ssize_t)head.meta);
}

static PyObject *next_part(void *argument) {
    Call *call = argument;
    Receiving *self = call->self;
    Next next;
    PyObject *answer = tidy(self) < 0 ? NULL : look_and_map(call, &next, 0);
    const int found = answer && next.slot >= 0;
    if (found ? next.form != call->form
              : answer && atomic_load(&self->ring.control->aborted) == self->next_seq - 1)
        REPLACE(answer, Py_NewRef(Py_None));
    else if (answer == Py_None) REPLACE(answer, deliver_part(call, &next));
    return answer;
}

/* Ends the last part, and takes the next if it has that form. None if the sender gave up. */
static PyObject *py_take_part(PyObject *self, PyObject *args) {
    Call call;
    uint64_t form = PART;
    if (read_call((Receiving *)self, args, &call, &form) < 0) return NULL;
    call.form = (uint32_t)form;
    return until(next_part, awaited, &call, &call.deadline);
}

/* Whether the part, which takes that many bytes of its slot, is lent where it lies. */
static PyObject *py_lends_part(PyObject *object, PyObject *argument) {
    Receiving *self = (Receiving *)object;
    uint64_t nbytes;
    if (!as_u64(argument, &nbytes)) return NULL;
    if (!self->part) return raising(RAISE(self, "closed_error", ""));
    if (nbytes < self->part->nbytes) self->part->nbytes = nbytes;
    const int in_place = lends_in_place(self, self->part_slot, nbytes);
    return in_place < 0 ? NULL : PyBool_FromLong(in_place);
}

static PyObject *py_tidy(PyObject *self, PyObject *unused) {
    return ((Ring *)self)->born == forks && tidy((Receiving *)self) < 0 ? NULL : Py_NewRef(Py_None);
}

/* As `tidy`, for a thread that may call no driver. */
static PyObject *py_drop_part(PyObject *self, PyObject *unused) {
    return end_part((Receiving *)self, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_put_back(PyObject *self, PyObject *message) {
    if (Py_TYPE(message) == message_type) message_put_back((Message *)message);
    Py_RETURN_NONE;
}

/* The rest need not be fast. */

/* The generation, and for each segment's number its handle. */
static PyObject *py_segments(PyObject *self, PyObject *unused) {
    RingControl *control = ((Ring *)self)->control;
    const uint64_t generation = atomic_load(&control->generation);
    PyObject *found = PyDict_New();
    for (int slot = 0; found && slot < POOL_SLOTS; slot++) {
        const uint64_t segment = atomic_load(&control->slots[slot].segment);
        if (!segment || segment % POOL_SLOTS != (uint64_t)slot) continue;
        const char *text = control->handles[slot];
        PyObject *number = PyLong_FromUnsignedLongLong(segment);
        PyObject *handle = PyBytes_FromStringAndSize(text, (Py_ssize_t)strnlen(text, HANDLE_ROOM));
        if (!number || !handle || PyDict_SetItem(found, number, handle) < 0) Py_CLEAR(found);
        RELEASE(number, handle);
    }
    return Py_BuildValue("KN", generation, found);
}

static PyObject *py_add_segment(PyObject *self, PyObject *fields) {
    int first, count;
    return ring_add_segment((Ring *)self, fields, &first, &count) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_drop_segment(PyObject *self, PyObject *number) {
    uint64_t segment;
    if (!as_u64(number, &segment)) return NULL;
    ring_drop_segment((Ring *)self, segment);
    Py_RETURN_NONE;
}

/* Leaves the slots that are due to the retirer, and takes a new tripwire. */
static PyObject *py_retire_due(PyObject *object, PyObject *tripwire) {
    Receiving *self = (Receiving *)object;
    REPLACE(self->tripwire, Py_NewRef(tripwire));
    retire_due(self);
    Py_RETURN_NONE;
}

static PyObject *py_note_change(PyObject *self, PyObject *unused) {
    ring_note_change((Ring *)self);
    Py_RETURN_NONE;
}

static PyObject *py_check_connected(PyObject *self, PyObject *unused) {
    return check_connected(self) < 0 ? NULL : Py_NewRef(Py_None);
}

/* For this receiver the channel ends after what has been sent so far. */
static PyObject *py_stop_here(PyObject *object, PyObject *unused) {
    Receiving *self = (Receiving *)object;
    Cell *filled = self->ring.filled->cell;
    const uint64_t promised = cell_promised(filled);
    if (!atomic_load(&self->ring.control->end) && !cell_failure(filled))
        self->stop_at = promised + 1;
    cell_interrupt(filled);
    Py_RETURN_NONE;
}

/* How many messages were sent for it that it has neither taken nor skipped. */
static PyObject *py_untaken(PyObject *object, void *unused) {
    const Receiving *self = (Receiving *)object;
    const uint64_t promised = cell_promised(self->ring.filled->cell), given = end_of(self);
    const uint64_t end = given ? given : promised + 1;
    const uint64_t next = self->next_seq > self->first_seq ? self->next_seq : self->first_seq;
    return PyLong_FromUnsignedLongLong(end > next ? end - next : 0);
}

static PyObject *py_in_a_call(PyObject *self, void *unused) {
    return PyBool_FromLong(((Ring *)self)->turn != 0);
}

/* Whether it has put a message back, or is to resume a transfer. */
static PyObject *py_has_begun(PyObject *object, void *unused) {
    const Receiving *self = (Receiving *)object;
    return PyBool_FromLong(self->paused || self->count[CLAIMED]);
}

/* It calls no driver. Messages and arrays that the user still has give their own slots back. */
static PyObject *py_say_goodbye(PyObject *object, PyObject *unused) {
    Receiving *self = (Receiving *)object;
    Cell *done = self->done->cell;
    if (self->ring.closed) Py_RETURN_NONE;
    self->ring.closed = 1;
    const int result = end_part(self, 0);
    for (int slot; (slot = oldest_slot(self, CLAIMED)) >= 0;) return_slot(self, slot);
    cell_promise(done, LEFT);
    note_change_of_row(done);
    cell_interrupt(self->ring.filled->cell);
    ring_note_change(&self->ring);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static int receiving_init(Receiving *self, PyObject *args, PyObject *kwargs) {
    PyObject *fields, *done, *copy;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OO!O&O&O&O&KiiOp",
            KEYWORDS("ring", "done", "row", "row_ptr", "epoch", "first", "dropped", "backlog",
                     "most_draining", "copy", "fleeting"),
            &fields, timeline_type, &done, as_address, &self->row, as_u64, &self->row_ptr, as_u64,
            &self->epoch, as_u64, &self->first_seq, &self->dropped, &self->backlog,
            &self->most_draining, &copy, &self->fleeting) ||
        ring_init(&self->ring, fields) < 0)
        return -1;
    self->done = (Timeline *)Py_NewRef(done);
    /* Under `latest`, the newest message from before it joined may still be there. */
    self->next_seq = self->first_seq - (self->backlog && self->first_seq > 1);
    self->copies = copy == Py_False                    ? NEVER
                   : copy == Py_True || self->fleeting ? ALWAYS
                                                       : IF_NEEDED;
    note_progress(self->row, self->next_seq, 0, self->dropped);
    self->count[VACANT] = POOL_SLOTS;
    self->slot = calloc(POOL_SLOTS, sizeof *self->slot);
    return self->slot ? 0 : discard(PyErr_NoMemory());
}

static void receiving_dealloc(Receiving *self) {
    free(self->slot);
    ring_clear(&self->ring);
    RELEASE(self->tripwire, self->part, self->done, self->last.encoded, self->last.contents);
    free_instance(OBJECT(self));
}

static PyMethodDef receiving_methods[] = {
    {"recv", FAST(py_recv), NULL},
    {"try_recv", py_try_recv, METH_VARARGS, NULL},
    {"route", FAST(py_route), NULL},
    {"peek", py_peek, METH_NOARGS, NULL},
    {"put_back", py_put_back, METH_O, NULL},
    {"begin_transfer", py_begin_transfer, METH_VARARGS, NULL},
    {"take_part", py_take_part, METH_VARARGS, NULL},
    {"lends_part", py_lends_part, METH_O, NULL},
    {"tidy", py_tidy, METH_NOARGS, NULL},
    {"drop_part", py_drop_part, METH_NOARGS, NULL},
    {"segments", py_segments, METH_NOARGS, NULL},
    {"add_segment", py_add_segment, METH_O, NULL},
    {"drop_segment", py_drop_segment, METH_O, NULL},
    {"retire_due", py_retire_due, METH_O, NULL},
    {"note_change", py_note_change, METH_NOARGS, NULL},
    {"check_connected", py_check_connected, METH_NOARGS, NULL},
    {"stop_here", py_stop_here, METH_NOARGS, NULL},
    {"say_goodbye", py_say_goodbye, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef receiving_properties[] = {{"untaken", py_untaken, NULL, NULL, NULL},
                                             {"in_a_call", py_in_a_call, NULL, NULL, NULL},
                                             {"has_begun", py_has_begun, NULL, NULL, NULL},
                                             {0}};

static PyMemberDef receiving_members[] = {
    FIELD(Receiving, next_seq, T_ULONGLONG),
    FIELD(Receiving, dropped, T_ULONGLONG),
    FIELD(Receiving, stop_at, T_ULONGLONG),
    FIELD(Receiving, backlog, T_INT),
    {"closed", T_BOOL, offsetof(Receiving, ring.closed), READONLY, NULL},
    WRITABLE_FIELD(Receiving, paused, T_BOOL),
    {0},
};

DEFINE_TYPE(receiving, Receiving, .name = IN_EXT("Receiving"), .init = receiving_init,
            .dealloc = receiving_dealloc, .methods = receiving_methods,
            .members = receiving_members, .properties = receiving_properties);
