/* Board: one member's view of a queue. See queue.h.
 *
 * No call here waits. One that cannot go on returns a list of what to wait for, and Python sleeps
 * on that, in a thread or in an event loop. A move neither releases the GIL nor calls Python, so
 * threads need no turns, and Ctrl-C falls before it or after it. */
#include "core/queue.h"

#define WAITERS_TIME 0.5 /* for the first waiter to come for its room */
#define MOST_ITEMS 16384

_Static_assert(offsetof(QueueControl, rows) == 4096 && sizeof(MemberRow) == 128,
               "the layout is fixed");

int board_check(Board *self) {
    if (self->born != forks) return raise_made(PyObject_CallNoArgs(linked.inherited));
    return self->closed ? RAISE(self, "closed_error", "") : 0;
}

static int board_orphaned(const Board *self) {
    return atomic_load(&self->queue.control->arrivals.verdict) != 0;
}

static uint32_t peek_at(const Board *self, uint32_t index) {
    return (uint32_t)atomic_load(&self->queue.ledger.words[index]);
}

int board_move(Board *self, Move *move) {
    const int result = make_move(&self->queue, move);
    if (result == BROKEN) return MALFORMED("a queue's records are damaged");
    return result < SHUT ? result : RAISE(self, "refusal", "i", result);
}

/* Raises if the owner has gone, unless it closed cleanly, the arenas outlive it, and the caller
 * need not wait. */
int board_check_owner(Board *self, int would_wait) {
    if (!board_orphaned(self) || (!would_wait && self->lasting && peek_at(self, PHASE) != OPEN))
        return 0;
    return RAISE(self, "refusal", "i", ORPHANED);
}

static int add_blocker(PyObject *list, Board *self, SharedCell *shared, _Atomic uint64_t *word,
                       uint64_t value, int written_by) {
    Cell *cell = (Cell *)PyType_GenericAlloc(cell_type, 0);
    if (cell) cell->owner = Py_NewRef(self->kept), cell->shared = shared, cell->word = word;
    PyObject *triple = cell ? Py_BuildValue("NKi", cell, value, written_by) : NULL;
    const int result = triple ? PyList_Append(list, triple) : -1;
    return Py_XDECREF(triple), result;
}

PyObject *board_blockers(Board *self, SharedCell *cell, _Atomic uint64_t *word, uint64_t seen,
                         const Move *move) {
    PyObject *list = board_check_owner(self, 1) < 0 ? NULL : PyList_New(0);
    int result =
        list ? add_blocker(list, self, cell, word, seen + (seen < UINT64_MAX), HOST_WORD) : -1;
    for (uint32_t i = 0; !result && i < move->found.awaited; i++)
        result =
            add_blocker(list, self, cell, &self->queue.marks[move->awaited[i].record - 1].reached,
                        move->awaited[i].value, STREAM_WORD);
    if (result) Py_CLEAR(list);
    return list;
}

static int try_once(Board *self, Entry *entry, Move *move) {
    if (entry->role == WAITS) move->make = place_record, move->record = entry->record;
    const int result = board_move(self, move);
    if (result != MADE && result != NOT_YET) return result;
    if (move->found.units != entry->units) return MALFORMED("a queue's records are damaged");
    return entry_assume(entry, result ? WAITS : FILLS, move), result;
}

/* True once the entry has room; False if it is a reply that nobody wants; or the blockers. */
PyObject *board_place(Board *self, Entry *entry, int insists) {
    SharedCell *room = &self->queue.control->room;
    const uint64_t seen = atomic_load(&room->promised);
    const int arena = entry->parent != NULL;
    Move move = {.make = claim_record,
                 .record = arena ? entry->parent->record : 0,
                 .units = entry->units,
                 .insists = (char)insists};
    if (board_check(self) < 0 || board_check_owner(self, 0) < 0) return NULL;
    int result = try_once(self, entry, &move);
    if (result == NOT_YET || result == NO_RECORD) {
        Move sweeping = {.make = sweep_drained};
        while ((result = board_move(self, &sweeping)) == NOT_YET) {}
        if (result < 0) return NULL;
        if (move.found.idle_window && self->idle[arena].window != move.found.idle_window)
            self->idle[arena].window = move.found.idle_window, self->idle[arena].since = now();
        if (now() - self->idle[arena].since > WAITERS_TIME) move.overdue = self->idle[arena].window;
        result = try_once(self, entry, &move);
        if (result == NOT_YET || result == NO_RECORD)
            return board_blockers(self, room, &room->promised, seen, &sweeping);
    }
    return result < 0 ? NULL : PyBool_FromLong(result == MADE);
}

/* (nbytes, stream, request) gives an entry that has yet to be placed. */
static PyObject *py_entry(Board *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t nbytes;
    if (!expect_arguments(count, 3) || !as_u64(args[0], &nbytes) ||
        !expect_type(args[1], stream_type) ||
        (args[2] != Py_None && !expect_type(args[2], entry_type)))
        return NULL;
    const int arena = args[2] != Py_None;
    if (nbytes > (uint64_t)self->queue.capacity[arena] * UNIT)
        return RAISE(self, "too_large", "Ki", nbytes, arena), NULL;
    retirer_dispose(self->retirer);
    Entry *request = arena ? (Entry *)args[2] : NULL;
    if (request && request->child && request->child->role != ENDED)
        return RAISE(self, "refusal", "i", TWICE), NULL;
    Entry *entry = entry_new(self, (Stream *)args[1]);
    if (!entry) return NULL;
    entry->role = IS_NEW, entry->nbytes = nbytes,
    entry->units = (uint32_t)((nbytes + UNIT - 1) / UNIT);
    if (request) entry->parent = (Entry *)Py_NewRef(args[2]), request->child = entry;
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
        .make = take_item, .member = self->holding || board_orphaned(self), .peeks = !entry};
    int result = board_check(self);
    /* A queue that is closed and empty just ends, whether or not its owner is still there. */
    if (!result && (peek_at(self, PHASE) == OPEN || peek_at(self, DEPTH)))
        result = board_check_owner(self, 0);
    if (!result && !atomic_load(&row->consumes)) atomic_store(&row->consumes, 1);
    if (!result) result = board_move(self, &move);
    if (result == MADE && !entry) Py_RETURN_TRUE;
    if (result == MADE) {
        entry_assume(entry, HOLDS, &move);
        entry->attempt = move.found.attempt, entry->is_request = move.found.outcome != NO_REQUEST;
        return OBJECT(entry);
    }
    Py_XDECREF(OBJECT(entry));
    return result < 0
               ? NULL
               : board_blockers(self, &control->arrivals, &control->arrivals.promised, seen, &move);
}

static PyObject *py_check_owner(PyObject *self, PyObject *unused) {
    return board_check_owner((Board *)self, 0) < 0 ? NULL : Py_NewRef(Py_None);
}

/* The rest happens once for a member, a death or a look at the statistics. */

static PyObject *py_entries(PyObject *self, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (Entry *entry = ((Board *)self)->entries; list && entry; entry = entry->next)
        if (PyList_Append(list, OBJECT(entry)) < 0) Py_CLEAR(list);
    return list;
}

typedef struct {
    Move move;
    uint32_t words[RECORDS];
} Reading;

static int read_totals(Step *step, Move *move) {
    for (uint32_t i = 0; i < RECORDS; i++) ((Reading *)move)->words[i] = ledger_get(step, i);
    return MADE;
}

/* The ledger's words before its records, as they were at one moment. */
static PyObject *py_totals(PyObject *object, PyObject *unused) {
    Board *self = (Board *)object;
    Move sweeping = {.make = sweep_drained};
    Reading reading = {.move = {.make = read_totals}};
    int result = self->born == forks ? NOT_YET : board_check(self);
    while (result == NOT_YET) result = board_move(self, &sweeping);
    if (result < 0 || board_move(self, &reading.move) < 0) return NULL;
    return PyBytes_FromStringAndSize((char *)reading.words, sizeof reading.words);
}

/* The fields of pages.py's Record, for each record in use, or for one item's. This is no snapshot:
 * other members may change the records meanwhile. */
static PyObject *py_records(PyObject *object, PyObject *args) {
    Board *self = (Board *)object;
    uint32_t only = 0;
    if (!PyArg_ParseTuple(args, "|I", &only)) return NULL;
    const uint32_t items = self->queue.items, fresh = only ? only : peek_at(self, FRESH);
    PyObject *list = discard(py_totals(object, NULL)) < 0 ? NULL : PyList_New(0);
    for (uint32_t item = only ? only : 1; list && item <= items && item <= fresh; item++) {
        for (uint32_t record = item; list && record <= item + items; record += items) {
            const uint32_t status = peek_at(self, OF(record, STATUS));
            const Mark *mark = &self->queue.marks[record - 1];
            const int settled =
                !MARKED(status) || atomic_load(&mark->reached) >= atomic_load(&mark->wanted);
            if (STATE(status) == FREE) continue;
            PyObject *row =
                Py_BuildValue("IiIIIiII", item, record != item, STATE(status), HOLDER(status),
                              peek_at(self, OF(item, ASKER)) % MOST_WRITERS, settled,
                              peek_at(self, OF(record, UNITS)),
                              peek_at(self, PUT) - peek_at(self, OF(item, NUMBER)));
            if (!row || PyList_Append(list, row) < 0) Py_CLEAR(list);
            Py_XDECREF(row);
        }
    }
    return list;
}

/* (item, member, pid, retries) gives the item's fate (a count's index, or 0) and its attempt. */
static PyObject *py_dismiss(PyObject *object, PyObject *args) {
    Board *self = (Board *)object;
    Move move = {.make = dismiss_item};
    if (!PyArg_ParseTuple(args, "IIII", &move.record, &move.member, &move.pid, &move.retries))
        return NULL;
    if (!move.member || !move.record || move.record > self->queue.items)
        return PyErr_Format(PyExc_IndexError, "there is no such item or member");
    return board_move(self, &move) < 0
               ? NULL
               : Py_BuildValue("II", move.found.outcome, move.found.attempt);
}

static int enter_phase(Step *step, Move *move) {
    ledger_set(step, PHASE, move->member);
    return move->found.for_consumers = move->found.for_producers = 1, MADE;
}

static PyObject *py_set_phase(PyObject *self, PyObject *args) {
    Move move = {.make = enter_phase};
    if (!PyArg_ParseTuple(args, "I", &move.member) || board_move((Board *)self, &move) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* Wakes every sleeper, since a process that died or stopped just after a move woke nobody. */
static PyObject *py_wake_all(PyObject *object, PyObject *unused) {
    Queue *queue = &((Board *)object)->queue;
    const uint32_t fresh = peek_at((Board *)object, FRESH);
    spread_news(&queue->control->arrivals), spread_news(&queue->control->room);
    for (uint32_t item = 1; item <= queue->items && item <= fresh; item++) {
        const uint32_t asker = peek_at((Board *)object, OF(item, ASKER));
        if (asker) wake_asker(queue, asker, item);
    }
    Py_RETURN_NONE;
}

static size_t headers_at(uint32_t items) {
    const size_t end = sizeof(QueueControl) + 8 * (size_t)OF(2 * items + 1, 0);
    return end + -end % ITEM_HEADER_BYTES;
}

static int check_items(uint32_t items) {
    if (items && items <= MOST_ITEMS) return 0;
    return PyErr_Format(PyExc_ValueError, "a queue has 1 to %d items", MOST_ITEMS), -1;
}

static int board_init(Board *self, PyObject *args, PyObject *kwargs) {
    Queue *queue = &self->queue;
    PyObject *kept, *retirer;
    unsigned char member;
    int lasting;
    if (self->kept) return PyErr_SetString(PyExc_TypeError, "it is set up already"), -1;
    if (!PyArg_ParseTuple(args, "OO!O&O&O&I(II)bp", &kept, retirer_type, &retirer, as_address,
                          &queue->control, as_address, &queue->marks, as_u64, &self->marks_ptr,
                          &queue->items, &queue->capacity[ITEMS], &queue->capacity[REPLIES],
                          &member, &lasting) ||
        check_items(queue->items) < 0)
        return -1;
    QueueControl *control = queue->control;
    queue->ledger = (Ledger){&control->head, control->words, control->logs,
                             OF(2 * queue->items + 1, 0), member};
    queue->headers = (char *)control + headers_at(queue->items);
    self->kept = Py_NewRef(kept), self->retirer = Py_NewRef(retirer);
    self->lasting = (char)lasting, self->born = forks;
    return 0;
}

static void board_dealloc(Board *self) {
    if (self->kept && self->born == forks)
        atomic_store(&self->queue.control->rows[self->queue.ledger.writer].left, 1);
    RELEASE(self->kept, self->retirer, self->last.encoded, self->last.contents);
    free_instance(OBJECT(self));
}

static PyMethodDef board_methods[] = {
    {"entry", FAST(py_entry), NULL},
    {"take", py_take, METH_O, NULL},
    {"check_owner", py_check_owner, METH_NOARGS, NULL},
    {"entries", py_entries, METH_NOARGS, NULL},
    {"totals", py_totals, METH_NOARGS, NULL},
    {"raw_records", py_records, METH_VARARGS, NULL},
    {"dismiss", py_dismiss, METH_VARARGS, NULL},
    {"set_phase", py_set_phase, METH_VARARGS, NULL},
    {"wake_all", py_wake_all, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef board_members[] = {{"closed", T_BOOL, offsetof(Board, closed), 0, NULL}, {0}};

static PyType_Slot board_slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_init, board_init},       {Py_tp_dealloc, board_dealloc},
    {Py_tp_methods, board_methods}, {Py_tp_members, board_members}, {0, NULL},
};

PyType_Spec board_spec = {
    "xipc._native.ext.Board",
    sizeof(Board),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    board_slots,
};

/* The bytes of the control pages, and of the marks. */
static PyObject *queue_bytes(PyObject *module, PyObject *args) {
    uint32_t items;
    if (!PyArg_ParseTuple(args, "I", &items) || check_items(items) < 0) return NULL;
    return Py_BuildValue("nn", headers_at(items) + 2 * (size_t)items * ITEM_HEADER_BYTES,
                         2 * items * sizeof(Mark));
}

PyMethodDef queue_functions[] = {{"queue_bytes", queue_bytes, METH_VARARGS, NULL},
                                 {NULL, NULL, 0, NULL}};
