/* See slots.h. */
#include "channel/slots.h"

void set_slot_state(Receiving *self, int slot, int state) {
    self->count[self->slot[slot].state]--;
    self->count[state]++;
    self->slot[slot].state = state;
    if (slot >= self->slot_extent) self->slot_extent = slot + 1;
}

int oldest_slot(const Receiving *self, int state) {
    int found = -1;
    for (int slot = 0, left = self->count[state]; left; slot++) {
        if (self->slot[slot].state != state) continue;
        if (found < 0 || self->slot[slot].seq < self->slot[found].seq) found = slot;
        left--;
    }
    return found;
}

static void enter(Receiving *self, int slot, int state, int phase) {
    set_slot_state(self, slot, state);
    set_phase(self->row, self->done->cell, slot, self->slot[slot].seq, phase);
}

void return_slot(Receiving *self, int slot) { enter(self, slot, VACANT, RETURNED); }

/* The one stream that has work, or NULL. IS_CAPTURING stands for several too. */
static int find_busy(Stream *first, PyObject *others, Stream **busy) {
    *busy = NULL;
    for (Py_ssize_t i = -1; i < PyList_Size(others); i++) {
        Stream *stream = i < 0 ? first : (Stream *)PyList_GetItem(others, i);
        const int state = stream_state(stream);
        if (state < 0) return -1;
        if (state == IS_CAPTURING || (state == IS_BUSY && *busy)) return IS_CAPTURING;
        if (state == IS_BUSY) *busy = stream;
    }
    return *busy ? IS_BUSY : IS_IDLE;
}

/* Has the slot returned after the holding's streams' work. If it is RETIRING afterwards, the
 * holding's claim must do that. */
static int mark(Receiving *self, int index, const Holding *holding) {
    const uint64_t seq = self->slot[index].seq;
    const uint64_t ptr = self->row_ptr + offsetof(Row, uses) + sizeof(uint64_t) * (size_t)index;
    Stream *stream = holding->stream;
    set_slot_state(self, index, MARKING);
    int state = holding->others     ? find_busy(stream, holding->others, &stream)
                : stream->is_inline ? IS_IDLE
                                    : IS_BUSY;
    if (state == IS_BUSY) {
        atomic_store(&self->row->uses[index], USE(seq, DRAINS));
        state = memory_track(&self->ring.memory, stream);
        /* Once the write is enqueued, the sender may fill the slot before this thread runs on. */
        if (!state)
            state = write_unless_capturing(stream, ptr, USE(seq, RETURNED),
                                           holding->others ? BUSY : MAYBE_IDLE);
    }
    if (state == IS_BUSY) {
        set_slot_state(self, index, VACANT);
        note_change_of_row(self->done->cell);
    } else if (state == IS_IDLE) {
        return_slot(self, index);
    } else {
        enter(self, index, RETIRING, DRAINS);
    }
    return state < 0 ? -1 : 0;
}

static Holding *take_due(Receiving *self, int *index) {
    Slot *slot = &self->slot[ *index = oldest_slot(self, DUE)];
    Holding *holding = slot->due;
    slot->due = NULL;
    return holding;
}

int return_due(Receiving *self) {
    int result = 0, index;
    while (!result && self->count[DUE]) {
        Holding *holding = take_due(self, &index);
        result = mark(self, index, holding);
        if (self->slot[index].state != RETIRING) holding_settle(holding);
        Py_DECREF(OBJECT(holding));
    }
    return result;
}

void retire_due(Receiving *self) {
    for (int index; self->count[DUE];) {
        Holding *holding = take_due(self, &index);
        enter(self, index, RETIRING, DRAINS);
        Py_DECREF(OBJECT(holding));
    }
}

/* The holding has gone, and its streams have finished. */
static void claim_ended(SlotClaim *claim) {
    Receiving *self = (Receiving *)claim->ring;
    if (self->slot[claim->slot].state == RETIRING) return_slot(self, claim->slot);
}

static int has_no_streams(const Holding *holding) {
    return holding->stream->is_inline && !holding->others;
}

static void become_due(Holding *holding) {
    const SlotClaim *claim = (SlotClaim *)holding->kept;
    Receiving *self = (Receiving *)claim->ring;
    holding->unreached = NULL;
    if (has_no_streams(holding)) return set_slot_state(self, claim->slot, RETIRING);
    self->slot[claim->slot].due = (Holding *)Py_NewRef(OBJECT(holding));
    set_slot_state(self, claim->slot, DUE);
    Py_CLEAR(self->tripwire);
}

/* The message has ended, and its slot waits for its arrays, or for a call that can mark it. */
static int outlive(Receiving *self, int index, Holding *holding) {
    enter(self, index, OUTLIVED, KEEPS);
    if (ring_claim(&self->ring, holding, index, claim_ended) < 0) return -1;
    holding->unreached = become_due;
    if (!holding->tokens) become_due(holding);
    return 0;
}

/* A loop's variable leaves the last message's slot due just as this one's is kept. The sender must
 * not see both as kept, or it would take another slot; nor both in use for as long as a driver's
 * call takes, or it would wait. */
static void say_that_due_slots_drain(Receiving *self) {
    for (int index = 0, left = self->count[DUE]; left; index++) {
        if (self->slot[index].state != DUE) continue;
        atomic_store(&self->row->uses[index], USE(self->slot[index].seq, DRAINS));
        left--;
    }
}

int end_slot(Receiving *self, int index, Holding *holding, int in_a_call) {
    if (holding->tokens || !(in_a_call || has_no_streams(holding))) {
        if (in_a_call) say_that_due_slots_drain(self);
        return outlive(self, index, holding) < 0 ? -1 : in_a_call ? return_due(self) : 0;
    }
    if (in_a_call && return_due(self) < 0) {
        outlive(self, index, holding);
        return -1;
    }
    const int result = mark(self, index, holding);
    if (self->slot[index].state != RETIRING) return result;
    return ring_claim(&self->ring, holding, index, claim_ended) | result;
}
