/* See pool.h. */
#include "channel/pool.h"
#include "core/clock.h"

#define MOST_INHERITED 1024 /* messages that are kept for a successor */
#define MOST_INHERITED_BYTES (UINT64_C(2) << 30)
#define CATCHING_UP 8 /* a successor must gain one message on the sender in every so many */

int is_present(const ReceiverRow *member) {
    const Cell *done = member->done->cell;
    return !member->ignored && !cell_failure(done) && cell_promised(done) != LEFT;
}

int is_reader(const Sending *self, const ReceiverRow *member) {
    if (is_present(member)) return 1;
    return member->keeps_place && !self->carries_transfers && !atomic_load(&member->row->retired) &&
           (member->is_heir || atomic_load(&member->row->ready));
}

static int active(const ReceiverRow *member) {
    return member->count[UNREAD] + member->count[HAS] + member->count[DRAINS];
}

/* RETURNED if the receiver has no claim on the slot. One that has gone may still have kernels or
 * arrays on what it took, until its lease ends. */
static int phase_for(const ReceiverRow *member, int slot, uint64_t seq) {
    const int phase = phase_in(member->row, slot, seq);
    if (member->exited) return RETURNED;
    if (phase == UNREAD)
        return member->present && !member->backlog && seq >= member->first_seq ? UNREAD : RETURNED;
    return phase == RETURNED || member->present ? phase : KEEPS;
}

uint64_t bytes_in_use(const Sending *self, uint64_t from) {
    uint64_t nbytes = 0;
    for (int index = 0; index < self->ring.extent; index++)
        if (self->slot[index].state != FREE_SLOT && self->slot[index].seq >= from)
            nbytes += place_after(self->ring.places[index].nbytes);
    return nbytes;
}

/* How far a receiver has got that is not waited for. One that blocks is known by its slots. */
static void read_progress(Sending *self, ReceiverRow *member) {
    const uint64_t next = atomic_load(&member->row->next), end = self->published + 1;
    member->next = next < member->first_seq ? member->first_seq : next < end ? next : end;
    member->vacant = !member->present && is_reader(self, member);
    if (member->vacant && (end - member->next > MOST_INHERITED || member->next <= self->forsaken ||
                           bytes_in_use(self, member->next) > MOST_INHERITED_BYTES))
        member->vacant = member->keeps_place = 0;
}

static void meet_members(Sending *self) {
    ReceiverRow *member;
    self->listeners = 0;
    EACH_MEMBER(member, self->members) {
        member->seen = cell_value(member->done->cell);
        self->listeners += member->present = (char)is_present(member);
        memset(member->count, 0, sizeof member->count);
        member->oldest = 0;
        if (member->first_seq && (member->backlog || !member->present)) read_progress(self, member);
    }
}

static void note_heard(Sending *self) {
    ReceiverRow *member;
    for (int index = 0; index < self->ring.extent; index++) {
        PoolSlot *slot = &self->slot[index];
        if (slot->state != SENT || slot->heard) continue;
        EACH_MEMBER(member, self->members) {
            slot->heard |= phase_in(member->row, index, slot->seq) != UNREAD;
            slot->declined |= member->first_seq <= slot->seq &&
                              (member->present ? member->backlog > 0
                                               : slot->seq < atomic_load(&member->row->left_at));
        }
        if (slot->heard && slot->seq >= self->unheard_from) self->unheard_from = slot->seq + 1;
    }
}

/* Counts the slot for each receiver. RETURNED if none has a claim, and KEEPS if all only keep it.
 */
static int count_uses(Sending *self, int index) {
    const uint64_t seq = self->slot[index].seq;
    ReceiverRow *member;
    int use = RETURNED;
    EACH_MEMBER(member, self->members) {
        const int phase = phase_for(member, index, seq);
        if (phase == RETURNED) continue;
        member->count[phase]++;
        if (phase != KEEPS && (!member->oldest || seq < member->oldest)) member->oldest = seq;
        if (use == RETURNED || phase != KEEPS) use = phase;
    }
    return use;
}

static int is_wanted(Sending *self, const PoolSlot *slot) {
    const uint64_t seq = slot->seq, newer = self->published - seq;
    ReceiverRow *member;
    if (self->keeps_unheard && !self->listeners && seq >= self->unheard_from)
        return ++self->unheard;
    if (seq <= self->forsaken) return 0;
    EACH_MEMBER(member, self->members)
        if (seq >= member->next &&
            (member->present ? newer < (uint64_t)member->backlog : member->vacant))
            return 1;
    return self->keeps_newest && !newer;
}

static void vacate(Sending *self, PoolSlot *slot) {
    if (slot->owed && !slot->heard && !slot->declined)
        *(self->keeps_unheard ? &self->lost : &self->unkept) += 1;
    if (slot->seq >= self->unheard_from) self->unheard_from = slot->seq + 1;
    slot->state = FREE_SLOT;
    self->busy--;
}

void survey(Sending *self) {
    Ring *ring = &self->ring;
    ReceiverRow *member;
    int kept = self->own;
    meet_members(self);
    note_heard(self);
    self->unheard = 0;
    for (int index = 0; index < ring->extent; index++) {
        PoolSlot *slot = &self->slot[index];
        if (slot->state != SENT) continue;
        int use = count_uses(self, index);
        if (is_wanted(self, slot)) continue;
        if (use == RETURNED) {
            atomic_store(&ring->control->slots[index].seq, 0);
            use = count_uses(self, index);
        }
        kept += use == KEEPS;
        if (use != RETURNED) continue;
        EACH_MEMBER(member, self->members) /* it may have come and gone since `note_heard` */
            slot->heard |= phase_in(member->row, index, slot->seq) != UNREAD;
        vacate(self, slot);
    }
    const int needed = self->busy > kept + ring->slots ? self->busy : kept + ring->slots;
    if (needed > self->needed) self->needed = needed;
    if (needed <= self->total && atomic_load(&ring->control->starved))
        atomic_store(&ring->control->starved, 0);
}

void count_slots(Sending *self) {
    self->total = 0;
    for (int index = 0; index < self->ring.extent; index++)
        self->total += self->ring.places[index].nbytes == self->slot_bytes;
}

void blame(Sending *self, uint64_t number) {
    ReceiverRow *member;
    if (!self->blamed && !number) return;
    const double time = now();
    EACH_MEMBER(member, self->members)
        if (member->number == self->blamed) member->waited += time - self->blamed_since;
    self->blamed = number;
    self->blamed_since = time;
}

static int holds_up(const Sending *self, const ReceiverRow *member) {
    if (member->backlog || active(member) < self->ring.slots) return 0;
    const uint64_t gained = atomic_load(&member->row->got) / CATCHING_UP;
    return (uint64_t)(active(member) - self->ring.slots) + gained >= (uint64_t)member->inherited;
}

/* What ends when that receiver has moved on from how the last survey found it. */
static PyObject *await_member(Sending *self, ReceiverRow *member) {
    blame(self, member->number);
    Cell *done = member->done->cell;
    PyObject *list = Py_None;
    int draining = 0;
    for (int index = 0; member->count[DRAINS] && index < self->ring.extent; index++) {
        const PoolSlot *slot = &self->slot[index];
        if (slot->state != SENT || phase_in(member->row, index, slot->seq) != DRAINS) continue;
        list = add_blocker(list, OBJECT(member), done->shared, &member->row->uses[index],
                           USE(slot->seq, RETURNED), STREAM_WORD);
        draining++;
    }
    const int has_moved = draining < member->count[DRAINS] && member->seen;
    return add_blocker(list, OBJECT(member), done->shared, done->word, member->seen + !has_moved,
                       HOST_WORD);
}

PyObject *held_up(Sending *self) {
    const int slots = self->ring.slots;
    ReceiverRow *member;
    /* With that few in use nobody can be, and there is a free one: most sends read no row. */
    if (self->busy < slots && self->total == slots && !self->transfer_from) Py_RETURN_NONE;
    survey(self);
    if (self->transfer_from && self->keeps_unheard && !self->listeners &&
        self->unheard_from > self->transfer_from)
        return raising(RAISE(self, "deserted", ""));
    if (self->unheard >= slots) return ring_await_change(&self->ring);
    EACH_MEMBER(member, self->members)
        if (holds_up(self, member)) return await_member(self, member);
    Py_RETURN_NONE;
}

static int pick(Sending *self) {
    const int extent = self->ring.extent;
    int last_resort = -1;
    for (int step = 1; step <= extent; step++) {
        const int index = (self->latest_slot + step) % extent;
        if (self->ring.places[index].nbytes != self->slot_bytes ||
            self->slot[index].state != FREE_SLOT)
            continue;
        if (!self->slot[index].closing) return index;
        last_resort = index;
    }
    return last_resort;
}

/* A receiver that cannot hold the sender up has at most `max_held` messages and one claim in hand.
 * If its row says more, that is damaged. */
static int expel_hoarders(Sending *self) {
    PyObject *members = Py_NewRef(self->members);
    ReceiverRow *member;
    int result = 0;
    EACH_MEMBER(member, members)
        if (!result && member->backlog && member->count[HAS] > self->ring.max_held + 1)
            result = CALL(self, "disconnect", "O", member);
    Py_DECREF(members);
    return result;
}

/* Gives up the oldest message that is kept only in case it is wanted. 0 if there is none. */
static int forsake_oldest(Sending *self) {
    uint64_t oldest = 0;
    for (int index = 0; index < self->ring.extent; index++) {
        const PoolSlot *slot = &self->slot[index];
        if (slot->state == SENT && slot->seq > self->forsaken && (!oldest || slot->seq < oldest))
            oldest = slot->seq;
    }
    if (!oldest) return 0;
    self->forsaken = oldest;
    survey(self);
    return 1;
}

PyObject *free_slot(Sending *self) {
    ReceiverRow *member;
    for (;;) {
        PyObject *answer = self->cleared ? Py_NewRef(Py_None) : held_up(self);
        if (answer != Py_None) return answer;
        Py_DECREF(answer);
        const int index = pick(self);
        if (index >= 0) {
            if (self->busy >= self->needed) self->needed = self->busy + 1;
            return PyLong_FromLong(self->latest_slot = index);
        }
        self->pauses++;
        PyObject *grown = expel_hoarders(self) < 0 ? NULL : ASK(self, "grow", "");
        if (discard(grown) < 0) return NULL;
        if (grown == Py_True) continue;
        /* There is no memory for another, so it makes do with those that will come back. */
        survey(self);
        atomic_store(&self->ring.control->starved, 1);
        if (pick(self) >= 0) continue;
        if (self->unheard) return ring_await_change(&self->ring);
        EACH_MEMBER(member, self->members)
            if (!member->backlog && active(member)) return await_member(self, member);
        while (pick(self) < 0)
            if (!forsake_oldest(self)) return raising(RAISE(self, "out_of_slots", ""));
    }
}

PyObject *await_return(Sending *self, int index, uint64_t seq) {
    const PoolSlot *slot = &self->slot[index];
    ReceiverRow *member;
    survey(self);
    blame(self, 0);
    if (slot->state != SENT || slot->seq != seq) Py_RETURN_NONE;
    if (self->keeps_unheard && !self->listeners && !slot->heard)
        return raising(RAISE(self, "deserted", ""));
    EACH_MEMBER(member, self->members) {
        Cell *done = member->done->cell;
        if (member->ignored || cell_failure(done) || phase_for(member, index, seq) == RETURNED)
            continue;
        blame(self, member->number);
        const int phase = phase_in(member->row, index, seq);
        PyObject *list = phase < DRAINS ? Py_None
                                        : add_blocker(Py_None, OBJECT(member), done->shared,
                                                      &member->row->uses[index], USE(seq, RETURNED),
                                                      STREAM_WORD);
        return add_blocker(list, OBJECT(member), done->shared, done->word, member->seen + 1,
                           HOST_WORD);
    }
    Py_RETURN_NONE;
}

static int receiver_row_init(ReceiverRow *self, PyObject *args, PyObject *kwargs) {
    PyObject *done, *kept;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O&O!O&iiO",
                                     KEYWORDS("number", "done", "row", "bell", "backlog", "kept"),
                                     as_u64, &self->number, timeline_type, &done, as_address,
                                     &self->row, &self->bell, &self->backlog, &kept))
        return -1;
    REPLACE(self->done, Py_NewRef(done));
    REPLACE(self->kept, Py_NewRef(kept));
    return 0;
}

static void receiver_row_dealloc(ReceiverRow *self) {
    RELEASE(self->done, self->kept);
    free_instance(OBJECT(self));
}

static PyObject *py_active(PyObject *self, void *unused) {
    return PyLong_FromLong(active((ReceiverRow *)self));
}

/* (got, dropped, age) */
static PyObject *py_figures(PyObject *self, void *unused) {
    const Row *row = ((ReceiverRow *)self)->row;
    return Py_BuildValue("KKd", (uint64_t)row->got, (uint64_t)row->dropped, (double)row->age);
}

static PyGetSetDef receiver_row_properties[] = {
    {"figures", py_figures, NULL, NULL, NULL},
    {"active", py_active, NULL, NULL, NULL},
    {0},
};

static PyMemberDef receiver_row_members[] = {
    FIELD(ReceiverRow, number, T_ULONGLONG),
    FIELD(ReceiverRow, first_seq, T_ULONGLONG),
    FIELD(ReceiverRow, backlog, T_INT),
    FIELD(ReceiverRow, waited, T_DOUBLE),
    WRITABLE_FIELD(ReceiverRow, keeps_place, T_BOOL),
    WRITABLE_FIELD(ReceiverRow, exited, T_BOOL),
    WRITABLE_FIELD(ReceiverRow, is_heir, T_BOOL),
    FIELD(ReceiverRow, vacant, T_BOOL),
    WRITABLE_FIELD(ReceiverRow, next, T_ULONGLONG),
    FIELD(ReceiverRow, oldest, T_ULONGLONG),
    {"unread", T_INT, offsetof(ReceiverRow, count[UNREAD]), READONLY, NULL},
    {"keeps", T_INT, offsetof(ReceiverRow, count[KEEPS]), READONLY, NULL},
    WRITABLE_FIELD(ReceiverRow, ignored, T_BOOL),
    {0},
};

DEFINE_TYPE(receiver_row, ReceiverRow, .name = IN_EXT("ReceiverRow"), .init = receiver_row_init,
            .dealloc = receiver_row_dealloc, .members = receiver_row_members,
            .properties = receiver_row_properties);
