/* The methods of Board: making entries, and what the owner needs. */
#include "arrays/layout.h"
#include "queue/entry.h"
#include "queue/pages.h"
#include "sync/retirer.h"

#define PATIENCE 0.25 /* for kept arrays to go, before a put asks for the overflow */

/* (nbytes, stream, request) gives an entry that has yet to be placed. */
static PyObject *py_entry(Board *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t nbytes;
    if (!expect_arguments(count, 3) || !as_u64(args[0], &nbytes) ||
        !expect_type(args[1], stream_type) ||
        (args[2] != Py_None && !expect_type(args[2], entry_type)))
        return NULL;
    const int arena = args[2] != Py_None;
    if (nbytes > (uint64_t)self->queue.capacity[arena] * UNIT) {
        RAISE(self, "too_large", "Ki", nbytes, arena);
        return NULL;
    }
    retirer_dispose(self->retirer);
    Entry *request = arena ? (Entry *)args[2] : NULL;
    if (request && request->child && request->child->role != ENDED) {
        RAISE(self, "refusal", "i", TWICE);
        return NULL;
    }
    Entry *entry = entry_new(self, (Stream *)args[1]);
    if (!entry) return NULL;
    entry->role = IS_NEW;
    entry->patience = PATIENCE;
    entry->nbytes = nbytes;
    entry->units = (uint32_t)((nbytes + UNIT - 1) / UNIT);
    if (request) {
        entry->parent = (Entry *)Py_NewRef(args[2]);
        request->child = entry;
    }
    return OBJECT(entry);
}

/* The next item's entry, or the blockers. With no stream it takes nothing, and gives True. */
static PyObject *py_take(PyObject *object, PyObject *stream) {
    Board *self = (Board *)object;
    QueueControl *control = self->queue.control;
    MemberRow *row = &control->rows[self->queue.ledger.writer];
    if (stream != Py_None && !expect_type(stream, stream_type)) return NULL;
    Entry *entry = stream == Py_None ? NULL : entry_new(self, (Stream *)stream);
    if (stream != Py_None && !entry) return NULL;
    const uint64_t seen = atomic_load(&control->arrivals.promised);
    Move move = {
        .make = take_item, .impatient = self->holding || board_orphaned(self), .peeks = !entry};
    int result = board_check(self);
    /* A queue that is closed and empty just ends, whether or not its owner is still there. */
    if (!result && (queue_peek(&self->queue, PHASE) == OPEN || queue_peek(&self->queue, DEPTH)))
        result = board_check_owner(self, 0);
    if (!result && !atomic_load(&row->consumes)) atomic_store(&row->consumes, 1);
    if (!result) result = board_move(self, &move);
    if (result == MADE && !entry) Py_RETURN_TRUE;
    if (result == MADE) {
        entry_assume(entry, HOLDS, &move);
        entry->attempt = move.found.attempt;
        entry->is_request = move.found.outcome != NO_REQUEST;
        return OBJECT(entry);
    }
    Py_XDECREF(OBJECT(entry));
    if (result >= 0 && self->superseded) result = RAISE(self, "refusal", "i", DRAINED);
    return result < 0 ? NULL
                      : board_blockers(self, &control->arrivals, &control->arrivals.promised, seen,
                                       move.peeks ? HOST_WORD : RIVALS_WORD, &move);
}

static PyObject *py_check_owner(PyObject *self, PyObject *unused) {
    return board_check_owner((Board *)self, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

/* The items of this member's news after `seen` and up to `last`; None if some are overwritten. */
static PyObject *py_recent(PyObject *self, PyObject *args) {
    uint64_t seen, last;
    if (!PyArg_ParseTuple(args, "O&O&", as_u64, &seen, as_u64, &last)) return NULL;
    if (last - seen > RECENT_LENGTH) Py_RETURN_NONE;
    int64_t items[RECENT_LENGTH];
    for (uint64_t i = 0; i < last - seen; i++)
        if (!(items[i] = recent_item(&((Board *)self)->queue, seen + 1 + i))) Py_RETURN_NONE;
    return sizes_tuple(items, (Py_ssize_t)(last - seen));
}

/* The rest is for joining, leaving and deaths, and need not be fast. */

static PyObject *py_entries(PyObject *self, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (Entry *entry = ((Board *)self)->entries; list && entry; entry = entry->next)
        if (PyList_Append(list, OBJECT(entry)) < 0) Py_CLEAR(list);
    return list;
}

/* (item, member, pid) gives the item's fate (a count's index, or 0) and its attempt. */
static PyObject *py_dismiss(PyObject *object, PyObject *args) {
    Board *self = (Board *)object;
    Move move = {.make = dismiss_item, .retries = self->retries};
    if (!PyArg_ParseTuple(args, "III", &move.record, &move.member, &move.pid)) return NULL;
    if (!move.member || !move.record || move.record > self->queue.items)
        return PyErr_Format(PyExc_IndexError, "there is no such item or member");
    return board_move(self, &move) < 0
               ? NULL
               : Py_BuildValue("II", move.found.outcome, move.found.attempt);
}

static PyObject *py_set_phase(PyObject *self, PyObject *args) {
    Move move = {.make = enter_phase};
    if (!PyArg_ParseTuple(args, "I", &move.phase) || board_move((Board *)self, &move) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *py_wake_all(PyObject *self, PyObject *args) {
    unsigned char member = 0;
    if (!PyArg_ParseTuple(args, "|b", &member)) return NULL;
    wake_all(&((Board *)self)->queue, member);
    Py_RETURN_NONE;
}

static void note_leaving(Board *self) {
    if (self->kept && self->born == forks && !self->sealed)
        atomic_store(&self->queue.control->rows[self->queue.ledger.writer].left, 1);
}

static PyObject *py_note_leaving(PyObject *self, PyObject *unused) {
    note_leaving((Board *)self);
    Py_RETURN_NONE;
}

/* For a member that is not the owner, and has nothing `live`. */
static PyObject *py_seal(PyObject *object, PyObject *unused) {
    Board *self = (Board *)object;
    note_leaving(self);
    self->closed = self->sealed = 1;
    Py_RETURN_NONE;
}

/* (pid) For a member whose GPU has failed, and that is not the owner. It dismisses itself and is
 * sealed, with no other thread in between. Gives the number of items that it left unfinished. */
static PyObject *py_resign(PyObject *object, PyObject *args) {
    Board *self = (Board *)object;
    const uint32_t items = self->sealed ? 0 : self->queue.items;
    unsigned pid, unfinished = 0;
    if (!PyArg_ParseTuple(args, "I", &pid)) return NULL;
    for (uint32_t item = 1; item <= items && item <= queue_peek(&self->queue, FRESH); item++) {
        Move move = {.make = dismiss_item,
                     .record = item,
                     .member = self->queue.ledger.writer,
                     .pid = pid,
                     .retries = self->retries,
                     .failed = 1};
        if (make_move(&self->queue, &move) == MADE) unfinished += move.found.outcome == UNFINISHED;
    }
    Py_DECREF(py_seal(object, NULL));
    if (items) wake_all(&self->queue, 0);
    return PyLong_FromUnsignedLong(unfinished);
}

static int board_init(Board *self, PyObject *args, PyObject *kwargs) {
    Queue *queue = &self->queue;
    PyObject *kept, *retirer;
    unsigned char member;
    int lasting;
    if (self->kept) return fail(PyExc_TypeError, "it is set up already");
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "OO!O&O&O&O&IIIbp",
            KEYWORDS("kept", "retirer", "control", "marks", "marks_ptr", "max_items", "item_units",
                     "reply_units", "retries", "member", "lasting"),
            &kept, retirer_type, &retirer, as_address, &queue->control, as_address, &queue->marks,
            as_u64, &self->marks_ptr, as_item_count, &queue->max_items, &queue->capacity[ITEMS],
            &queue->capacity[REPLIES], &self->retries, &member, &lasting))
        return -1;
    queue_open(queue, member);
    self->kept = Py_NewRef(kept);
    self->retirer = Py_NewRef(retirer);
    self->lasting = (char)lasting;
    self->born = forks;
    atomic_store(&queue->control->rows[member].joined, 1);
    return 0;
}

static void board_dealloc(Board *self) {
    note_leaving(self);
    RELEASE(self->kept, self->retirer, self->last.encoded, self->last.contents);
    free_instance(OBJECT(self));
}

static PyMethodDef board_methods[] = {
    {"entry", FAST(py_entry), NULL},
    {"take", py_take, METH_O, NULL},
    {"check_owner", py_check_owner, METH_NOARGS, NULL},
    {"recent", py_recent, METH_VARARGS, NULL},
    {"entries", py_entries, METH_NOARGS, NULL},
    {"counts", board_counts, METH_NOARGS, NULL},
    {"records", board_records, METH_VARARGS, NULL},
    {"groups", board_groups, METH_NOARGS, NULL},
    {"untaken", board_untaken, METH_VARARGS, NULL},
    {"dismiss", py_dismiss, METH_VARARGS, NULL},
    {"set_phase", py_set_phase, METH_VARARGS, NULL},
    {"wake_all", py_wake_all, METH_VARARGS, NULL},
    {"note_leaving", py_note_leaving, METH_NOARGS, NULL},
    {"seal", py_seal, METH_NOARGS, NULL},
    {"resign", py_resign, METH_VARARGS, NULL},
    {0},
};

static PyMemberDef board_members[] = {WRITABLE_FIELD(Board, closed, T_BOOL),
                                      WRITABLE_FIELD(Board, superseded, T_BOOL),
                                      FIELD(Board, live, T_UINT),
                                      WRITABLE_FIELD(Board, overflows, T_UBYTE),
                                      {0}};

DEFINE_TYPE(board, Board, .name = IN_EXT("Board"), .init = board_init, .dealloc = board_dealloc,
            .methods = board_methods, .members = board_members);
