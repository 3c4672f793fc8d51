/* See entry.h. */
#include "queue/entry.h"
#include "core/clock.h"
#include "core/list.h"
#include "sync/retirer.h"
#include "sync/timeline.h"

#define WAITERS_TIME 0.5 /* for the first waiter to come for its room */

static MemberRow *row_of(const Board *board) {
    return &board->queue.control->rows[board->queue.ledger.writer];
}
static int is_item(const Entry *self) { return self->record <= self->board->queue.items; }
static int is_excused(const Entry *self) { return self->superseded && !self->seen; }

Entry *entry_new(Board *board, Stream *stream) {
    Entry *self = (Entry *)PyType_GenericAlloc(entry_type, 0);
    if (!self) return NULL;
    self->board = (Board *)Py_NewRef(OBJECT(board));
    self->stream = (Stream *)Py_XNewRef(OBJECT(stream));
    LINK_IN(&board->entries, self);
    return self;
}

void entry_assume(Entry *self, int role, const Move *move) {
    self->board->live += self->role <= IS_NEW;
    self->role = role;
    self->record = move->found.record;
    self->units = move->found.units;
    self->start = (uint64_t)move->found.start * UNIT;
    self->arena = (is_item(self) ? ITEMS : REPLIES) + (move->found.overflowed ? OVERFLOW : 0);
    self->lendable = move->found.lendable;
    if (role == HOLDS) self->nbytes = (uint64_t)self->units * UNIT;
    if (role == HOLDS && is_item(self)) {
        self->board->holding++;
        atomic_fetch_add(&row_of(self->board)->got, 1);
        const double age = now() - atomic_load(&self->board->queue.marks[self->record - 1].time);
        atomic_store_explicit(&row_of(self->board)->age, age, memory_order_relaxed);
    }
}

/* Has the stream write the record's next mark. 1 if that is pending, and 0 if the stream was idle.
 * `state` is BUSY if the stream was just given work. */
static int mark(Entry *self, int state) {
    Board *board = self->board;
    if (self->stream->is_inline || board->sealed) return 0;
    const uint64_t value = want_next_mark(&board->queue.marks[self->record - 1]);
    state = write_unless_idle(self->stream, board->marks_ptr + sizeof(Mark) * (self->record - 1),
                              value, state);
    return state < 0 ? -1 : state == IS_BUSY;
}

static int move_unless_sealed(const Board *board, Move *move) {
    return board->sealed ? STALE : make_move(&board->queue, move);
}

static void write_failure(Entry *self) {
    ItemHeader *header = item_header(&self->board->queue, self->record + self->board->queue.items);
    const size_t size = self->why ? (size_t)PyBytes_Size(self->why) : 0;
    header->head = (Head){size < ITEM_HEADER_ROOM ? (uint32_t)size : ITEM_HEADER_ROOM, 0};
    if (size) memcpy(&header->head + 1, PyBytes_AsString(self->why), header->head.body);
}

/* Gives up the entry's record or request, without Python. */
static int give_up(Entry *self, int role, int marked) {
    Board *board = self->board;
    Move move = {.make = role == ASKS    ? cancel_request
                         : role == KEEPS ? stop_keeping
                                         : release_record,
                 .record = self->record,
                 .member = board->queue.ledger.writer,
                 .retries = self->unreadable ? 0 : board->retries,
                 .marked = (char)marked};
    self->role = ENDED;
    if (role <= IS_NEW) return MADE;
    board->live--;
    if (role == HOLDS && is_item(self)) {
        board->holding--;
        move.failed = self->is_request ? !self->replied : self->why != NULL;
        if (self->is_request && !self->replied && !board->sealed) write_failure(self);
    }
    return move_unless_sealed(board, &move);
}

static void note_unreached(Holding *holding) {
    Entry *keeper = (Entry *)holding->kept;
    if (holding_is_reached(holding)) return;
    LINK_OUT(keeper);
    LINK_IN(&keeper->board->unreached, keeper);
}

/* Lets go of the holding. 1 if a keeper now guards the room, against its arrays and its streams. */
static int pass_to_a_keeper(Entry *self) {
    Holding *holding = self->holding;
    if (!holding) return 0;
    self->holding = NULL;
    Move move = {.make = keep_record, .record = self->record};
    const int kept = holding_is_reached(holding) && move_unless_sealed(self->board, &move) == MADE;
    Entry *keeper = kept ? entry_new(self->board, self->stream) : NULL;
    if (keeper) {
        self->board->live++;
        keeper->role = KEEPS;
        keeper->record = move.found.record;
        holding->kept = OBJECT(keeper);
        holding->unreached = note_unreached;
    } else if (kept) PyErr_Clear(); /* a leak is safer than freeing what an array uses */
    Py_DECREF(OBJECT(holding));
    return kept;
}

/* The retirer takes as long as many items do, and so much room would be kept meanwhile that they
 * had to be copied. So a caller that is using a keeper's stream anyway marks that keeper's record.
 */
static int mark_unreached(Board *board, Stream *stream) {
    int marked = 0;
    for (Entry *keeper; marked >= 0 && (keeper = board->unreached);) {
        LINK_OUT(keeper);
        if (!same_stream(keeper->stream, stream) ||
            STATE(queue_peek(&board->queue, OF(keeper->record, STATUS))) != KEPT)
            continue;
        Py_INCREF(OBJECT(keeper));
        if ((marked = mark(keeper, MAYBE_IDLE)) >= 0) give_up(keeper, KEEPS, marked);
        Py_DECREF(OBJECT(keeper));
    }
    return marked < 0 ? discard(none_unless_interrupted()) : 0;
}

static void undo_taking(Entry *self) {
    Board *board = self->board;
    Move move = {.make = put_back_record, .record = self->record};
    move_unless_sealed(board, &move);
    self->delivered = 0;
    Py_CLEAR(self->holding);
    if (!is_item(self)) {
        self->role = ASKS;
        self->record -= board->queue.items;
        return;
    }
    self->role = ENDED;
    board->live--;
    board->holding--;
    atomic_fetch_sub(&row_of(board)->got, 1);
}

/* Gives the record up. If streams may still use it, it passes to a new entry with no stream, which
 * the retirer drops once they have finished. */
static void abandon(Entry *self) {
    const int role = self->role;
    self->role = ENDED;
    if ((role != FILLS && role != HOLDS) || !self->stream || pass_to_a_keeper(self)) {
        give_up(self, role, 0);
        return;
    }
    Entry *heir = entry_new(self->board, NULL);
    if (!heir) return PyErr_Clear(); /* a leak is safer than freeing what a stream uses */
    heir->role = role;
    heir->record = self->record;
    heir->why = Py_XNewRef(self->why);
    heir->is_request = self->is_request;
    heir->replied = self->replied;
    if (retire_after(self->board->retirer, self->stream, OBJECT(heir)) < 0) PyErr_Clear();
    Py_DECREF(OBJECT(heir));
}

/* For an item that is dropped unreleased: finds out whether an exception is the cause. */
static void blame(Entry *self, PyObject **type, PyObject **error, PyObject **traceback) {
    PyObject *cause = cause_of_dropping(type, error, traceback);
    self->why = cause ? ASK(self->users, "text_of_dropping", "Oi", cause, self->seen) : NULL;
    Py_XDECREF(cause);
    if (!self->why) report_in_finaliser();
    else if (!PyBytes_Check(self->why)) Py_CLEAR(self->why);
}

/* At exit the record is left held, so that the owner redelivers the item to another member. */
static void entry_dealloc(Entry *self) {
    LINK_OUT(self);
    if (self->parent && self->parent->child == self) self->parent->child = NULL;
    if (self->role > IS_NEW && self->board->born == forks && Py_IsInitialized()) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        /* Ctrl-C can land just as `get` returns, and drop an item unseen. Put that one back. */
        if (self->role == HOLDS && self->stream && !self->seen && !self->superseded &&
            (type || !self->delivered))
            undo_taking(self);
        if (self->role == HOLDS && self->users && !self->why && !is_excused(self))
            blame(self, &type, &error, &traceback);
        abandon(self);
        PyErr_Restore(type, error, traceback);
    }
    RELEASE(self->parent, self->stream, self->holding, self->why, self->users, self->board);
    free_instance(OBJECT(self));
}

static int expect_role(Entry *self, int first, int last) {
    if (board_check(self->board) < 0) return -1;
    if ((int)self->role < first || (int)self->role > last)
        return RAISE(self->board, "refusal", "i", OVER);
    if (self->parent && self->parent->role != HOLDS)
        return RAISE(self->board, "refusal", "i", OVER);
    return self->parent && self->parent->replied ? RAISE(self->board, "refusal", "i", TWICE) : 0;
}

static int try_once(Board *board, Entry *entry, Move *move) {
    if (entry->role == WAITS) {
        move->make = place_record;
        move->record = entry->record;
    }
    const int result = board_move(board, move);
    if (result != MADE && result != NOT_YET) return result;
    if (move->found.units != entry->units) return MALFORMED("a queue's records are damaged");
    entry_assume(entry, result ? WAITS : FILLS, move);
    return result;
}

static int wants_the_overflow(Entry *entry, const Move *move) {
    if (!move->found.crowded || move->overflows) {
        entry->crowded_since = 0;
        return 0;
    }
    if (!entry->crowded_since) entry->crowded_since = now();
    entry->stuck = move->found.crowded > 1;
    return entry->stuck || now() - entry->crowded_since >= entry->patience;
}

/* Returns whether the record that the move has found in the window has been there for too long. */
static int time_holdout(struct Holdout *known, const Move *move) {
    if (!move->found.window) return 0;
    const double time = now();
    if (known->window != move->found.window)
        *known = (struct Holdout){move->found.window, 0, time, WAITERS_TIME};
    const int late = known->record && time - known->since > known->patience;
    if (known->record == move->found.holdout) return late;
    *known =
        (struct Holdout){known->window, move->found.holdout, time, known->patience * (1 + late)};
    return 0;
}

/* True once the entry has room; False if it is a reply that nobody wants; None if Python is to map
 * the overflow first; or the blockers. */
static PyObject *seek_room(Board *board, Entry *entry, int insists) {
    const Queue *queue = &board->queue;
    SharedCell *room = &queue->control->room;
    const uint64_t seen = atomic_load(&room->promised);
    const int arena = entry->parent != NULL;
    Move move = {.make = claim_record,
                 .record = arena ? entry->parent->record : 0,
                 .units = entry->units,
                 .holdout = board->holdout[arena].record,
                 .insists = (char)insists,
                 .overflows = board->overflows >> arena & 1};
    if (board_check(board) < 0 || board_check_owner(board, 0) < 0) return NULL;
    int result = try_once(board, entry, &move);
    if (result == NOT_YET || result == NO_RECORD) {
        Move sweeping = {.make = sweep_drained};
        while ((result = board_move(board, &sweeping)) == NOT_YET) {}
        if (result < 0) return NULL;
        if (move.found.idle_window && board->idle[arena].window != move.found.idle_window) {
            board->idle[arena].window = move.found.idle_window;
            board->idle[arena].since = now();
        }
        if (now() - board->idle[arena].since > WAITERS_TIME)
            move.overdue = board->idle[arena].window;
        move.intrudes = (char)time_holdout(&board->holdout[arena], &move);
        if (entry->role == WAITS) atomic_store(news_of_room(queue, entry->record), 0);
        result = try_once(board, entry, &move);
        if (result == NOT_YET && wants_the_overflow(entry, &move)) Py_RETURN_NONE;
        if (result == NOT_YET)
            return board_blockers(board, &queue->control->answers[queue->ledger.writer],
                                  news_of_room(queue, entry->record), 0, HOST_WORD, &sweeping);
        if (result == NO_RECORD)
            return board_blockers(board, room, &room->promised, seen,
                                  arena ? HOST_WORD : RIVALS_WORD, &sweeping);
    }
    return result < 0 ? NULL : PyBool_FromLong(result == MADE);
}

static PyObject *py_place(PyObject *object, PyObject *insists) {
    Entry *self = (Entry *)object;
    PyObject *answer = expect_role(self, IS_NEW, WAITS) < 0
                           ? NULL
                           : seek_room(self->board, self, insists == Py_True);
    if (answer == Py_False) self->parent->replied = 1;
    return answer;
}

/* The holding for arrays in its room. It needs `lendable`, since they may be kept. */
static PyObject *py_lend(PyObject *object, PyObject *memory) {
    Entry *self = (Entry *)object;
    if (expect_role(self, FILLS, HOLDS) < 0 || !expect_type(memory, lendable_type)) return NULL;
    Holding *holding =
        holding_new((Lendable *)memory, self->start, self->nbytes, self->stream, NULL);
    if (holding && self->units) REPLACE(self->holding, Py_NewRef(OBJECT(holding)));
    return OBJECT(holding);
}

/* (body, meta, busy, asks). No array may be left of a holding, which must have been rejoined. */
static PyObject *py_publish(Entry *self, PyObject *const *args, Py_ssize_t count) {
    Board *board = self->board;
    if (!expect_arguments(count, 4) || expect_role(self, FILLS, FILLS) < 0) return NULL;
    const int marked = mark(self, args[2] == Py_True ? BUSY : MAYBE_IDLE);
    /* Other threads have run meanwhile. From here to the move, none does. */
    if (marked < 0 || expect_role(self, FILLS, FILLS) < 0 || board_check_owner(board, 0) < 0 ||
        write_header((char *)&item_header(&board->queue, self->record)->head, ITEM_HEADER_ROOM,
                     args[0], args[1]) < 0)
        return NULL;
    atomic_store_explicit(&board->queue.marks[self->record - 1].time, now(), memory_order_relaxed);
    Move move = {.make = publish_record,
                 .record = self->record,
                 .nbytes = self->nbytes,
                 .marked = (char)marked,
                 .asks = args[3] == Py_True};
    const int result = board_move(board, &move);
    if (result < 0) return NULL;
    Py_CLEAR(self->holding);
    if (self->parent) self->parent->replied = 1;
    else atomic_fetch_add(&row_of(board)->put, 1);
    if (result == UNWANTED) give_up(self, FILLS, marked);
    else if ((self->role = move.asks ? ASKS : ENDED) == ENDED) board->live--;
    Py_RETURN_NONE;
}

static PyObject *failure_of(Entry *self, const Move *move) {
    const Head *shared =
        &item_header(&self->board->queue, self->record + self->board->queue.items)->head;
    const Head head = *shared;
    PyObject *error =
        move->found.outcome == FAULTED ? ASK(self->board, "faulted", "I", move->found.start)
        : move->found.outcome == GIVEN_UP
            ? ASK(self->board, "given_up", "II", move->found.attempt, move->found.start)
        : check_head(&head, ITEM_HEADER_ROOM) < 0
            ? NULL
            : ASK(self->board, "failed", "y#", shared + 1, (Py_ssize_t)head.body);
    if (self->role == ASKS) give_up(self, ASKS, 0);
    raise_made(error);
    return NULL;
}

/* True once it holds its reply, or else the blockers. With no stream it only looks. */
static PyObject *py_collect(PyObject *object, PyObject *stream) {
    Entry *self = (Entry *)object;
    Board *board = self->board;
    if (expect_role(self, ASKS, ASKS) < 0 || board_check_owner(board, 0) < 0 ||
        (stream != Py_None && !expect_type(stream, stream_type)))
        return NULL;
    _Atomic uint64_t *news = &item_header(&board->queue, self->record + board->queue.items)->news;
    const uint64_t seen = atomic_load(news);
    Move move = {.make = collect_reply, .record = self->record, .peeks = stream == Py_None};
    const int result = board_move(board, &move);
    if (result < 0) return NULL;
    if (result == NOT_YET)
        return board_blockers(board, &board->queue.control->answers[board->queue.ledger.writer],
                              news, seen, HOST_WORD, &move);
    if (move.peeks) Py_RETURN_TRUE;
    if (move.found.outcome != REPLIED) return failure_of(self, &move);
    entry_assume(self, HOLDS, &move);
    REPLACE(self->stream, Py_NewRef(stream));
    Py_RETURN_TRUE;
}

/* ((layouts, offsets, skeleton), meta) */
static PyObject *py_header(PyObject *object, PyObject *unused) {
    Entry *self = (Entry *)object;
    if (expect_role(self, HOLDS, HOLDS) < 0) return NULL;
    const Head *shared = &item_header(&self->board->queue, self->record)->head, head = *shared;
    const char *bytes = (const char *)(shared + 1);
    PyObject *contents =
        check_head(&head, ITEM_HEADER_ROOM) < 0
            ? NULL
            : decode_body(&self->board->last, bytes, head.body, (uint64_t)self->units * UNIT);
    PyObject *meta = contents ? decode_meta(bytes + head.body, head.meta) : NULL;
    self->unreadable = !meta;
    PyObject *both = meta ? PyTuple_Pack(2, contents, meta) : NULL;
    RELEASE(contents, meta);
    return both;
}

static int set_why(PyObject *self, PyObject *why, void *unused) {
    if (why && why != Py_None && !expect_type(why, &PyBytes_Type)) return -1;
    REPLACE(((Entry *)self)->why, why == Py_None ? NULL : Py_XNewRef(why));
    return 0;
}

static int rejoin_unless_kept(Holding *holding) {
    if (!holding || holding->tokens) return 0;
    Py_INCREF(OBJECT(holding)); /* other threads run meanwhile */
    const int result = holding_rejoin(holding);
    Py_DECREF(OBJECT(holding));
    return result;
}

/* `why` is None if its consumer has finished with it, and else says why not. */
static PyObject *py_release(PyObject *object, PyObject *why) {
    Entry *self = (Entry *)object;
    if (self->role != HOLDS || !self->stream) Py_RETURN_NONE;
    if (self->board->born != forks) {
        board_check(self->board);
        return NULL;
    }
    if (set_why(object, why, NULL) < 0 || rejoin_unless_kept(self->holding) < 0) return NULL;
    if (self->role != HOLDS) Py_RETURN_NONE;
    self->role = ENDED; /* so that no other thread releases it while this one is in the driver */
    const int marked = pass_to_a_keeper(self) ? 0 : mark(self, MAYBE_IDLE);
    if (marked < 0) {
        self->role = HOLDS;
        return NULL;
    }
    if (give_up(self, HOLDS, marked) == BROKEN) {
        MALFORMED("a queue's records are damaged");
        return NULL;
    }
    return mark_unreached(self->board, self->stream) < 0 ? NULL : Py_NewRef(Py_None);
}

/* Gives up a request, or the room that was waited for or being filled. */
static PyObject *py_cancel(PyObject *object, PyObject *unused) {
    Entry *self = (Entry *)object;
    if (self->role != HOLDS && self->role != KEEPS && self->stream && self->board->born == forks)
        abandon(self);
    Py_RETURN_NONE;
}

static PyObject *py_put_back(PyObject *object, PyObject *unused) {
    Entry *self = (Entry *)object;
    if (self->role == HOLDS && self->board->born == forks) undo_taking(self);
    Py_RETURN_NONE;
}

/* It counts as finished from now on, unless its user has never looked at it, or does so again. */
static PyObject *py_excuse(PyObject *object, PyObject *unused) {
    Entry *self = (Entry *)object;
    self->superseded |= self->seen;
    self->seen = 0;
    Py_RETURN_NONE;
}

static PyObject *py_excused(PyObject *self, void *unused) {
    return PyBool_FromLong(is_excused((Entry *)self));
}

static PyObject *py_has_role(PyObject *self, void *role) {
    return PyBool_FromLong(((Entry *)self)->role == (uintptr_t)role);
}

/* For a request: whether `collect` now has more to do than to wait for the worker. */
static PyObject *py_is_due(PyObject *object, void *unused) {
    const Entry *self = (Entry *)object;
    const Board *board = self->board;
    return PyBool_FromLong(self->role != ASKS || board->closed || board_orphaned(board) ||
                           has_outcome(&board->queue, self->record));
}

static PyObject *py_dropped(PyObject *self, void *unused) {
    return PyBool_FromLong(!((Entry *)self)->stream);
}

static PyMethodDef entry_methods[] = {
    {"place", py_place, METH_O, NULL},
    {"lend", py_lend, METH_O, NULL},
    {"publish", FAST(py_publish), NULL},
    {"collect", py_collect, METH_O, NULL},
    {"header", py_header, METH_NOARGS, NULL},
    {"release", py_release, METH_O, NULL},
    {"cancel", py_cancel, METH_NOARGS, NULL},
    {"excuse", py_excuse, METH_NOARGS, NULL},
    {"put_back", py_put_back, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef entry_properties[] = {
    {"holds", py_has_role, NULL, NULL, (void *)HOLDS},
    {"asks", py_has_role, NULL, NULL, (void *)ASKS},
    {"is_due", py_is_due, NULL, NULL, NULL},
    {"dropped", py_dropped, NULL, NULL, NULL},
    {"excused", py_excused, NULL, NULL, NULL},
    {"keeps", py_has_role, NULL, NULL, (void *)KEEPS},
    {"why", NULL, set_why, NULL, NULL},
    {0},
};

static PyMemberDef entry_members[] = {
    FIELD(Entry, record, T_UINT),
    FIELD(Entry, start, T_ULONGLONG),
    FIELD(Entry, nbytes, T_ULONGLONG),
    FIELD(Entry, attempt, T_UINT),
    FIELD(Entry, arena, T_UINT),
    FIELD(Entry, is_request, T_BOOL),
    FIELD(Entry, lendable, T_BOOL),
    FIELD(Entry, stuck, T_BOOL),
    {"patience", T_DOUBLE, offsetof(Entry, patience), 0, NULL},
    {"users", T_OBJECT, offsetof(Entry, users), 0, NULL},
    {"delivered", T_BOOL, offsetof(Entry, delivered), 0, NULL},
    {"seen", T_BOOL, offsetof(Entry, seen), 0, NULL},
    {0},
};

DEFINE_TYPE(entry, Entry, .name = IN_EXT("Entry"), .dealloc = entry_dealloc,
            .methods = entry_methods, .members = entry_members, .properties = entry_properties);
