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

/* Has the slot returned after its streams' work. Unless that gives VACANT, the retirer must. */
static int mark(Receiving *self, int index, Stream *stream, PyObject *others) {
    Slot *slot = &self->slot[index];
    const uint64_t ptr = self->row_ptr + offsetof(Row, uses) + sizeof(uint64_t) * (size_t)index;
    const uint64_t returned = USE(slot->seq, RETURNED);
    slot->through = 0;
    set_slot_state(self, index, MARKING);
    int state = others ? find_busy(stream, others, &stream) : stream->is_inline ? IS_IDLE : IS_BUSY;
    if (state == IS_BUSY) {
        atomic_store(&self->row->uses[index], USE(slot->seq, DRAINS));
        state = memory_track(&self->ring.memory, stream);
        /* Once the write is enqueued, the sender may fill the slot before this thread runs on. */
        if (!state)
            state = write_unless_capturing(stream, ptr, returned, others ? BUSY : MAYBE_IDLE);
    }
    if (state == IS_BUSY) {
        set_slot_state(self, index, VACANT);
        cell_raise(self->done->cell, self->done->cell->word, cell_value(self->done->cell) + 1);
    } else if (state == IS_IDLE || slot->through) {
        return_slot(self, index);
    } else {
        enter(self, index, RETIRING, DRAINS);
    }
    return state < 0 ? -1 : 0;
}

int return_due(Receiving *self) {
    int result = 0;
    while (!result && self->count[DUE]) {
        const int index = oldest_slot(self, DUE);
        Slot *slot = &self->slot[index];
        Stream *stream = slot->stream;
        PyObject *others = slot->others;
        slot->stream = NULL;
        slot->others = NULL;
        result = mark(self, index, stream, others);
        RELEASE(stream, others);
    }
    return result;
}

/* The holding has gone, and its streams have finished. */
static void claim_ended(SlotClaim *claim) {
    Receiving *self = (Receiving *)claim->ring;
    Slot *slot = &self->slot[claim->slot];
    if (slot->seq != claim->seq || slot->state < OUTLIVED) return;
    slot->through = 1;
    if (slot->state == MARKING) return;
    void *streams[] = {slot->stream, slot->others};
    slot->stream = NULL;
    slot->others = NULL;
    return_slot(self, claim->slot);
    release_all(streams, 2);
}

static void become_due(Holding *holding) {
    const SlotClaim *claim = (SlotClaim *)holding->kept;
    Receiving *self = (Receiving *)claim->ring;
    Slot *slot = &self->slot[claim->slot];
    holding->unreached = NULL;
    slot->stream = (Stream *)Py_NewRef(OBJECT(holding->stream));
    slot->others = Py_XNewRef(holding->others);
    set_slot_state(self, claim->slot, DUE);
}

int end_slot(Receiving *self, int index, Holding *holding, int in_a_call) {
    const uint64_t seq = self->slot[index].seq;
    /* The due ones go first, or the sender would see one more kept, and take a slot for it. */
    int result = in_a_call ? return_due(self) : 0;
    if (!holding->tokens && !result &&
        (in_a_call || (holding->stream->is_inline && !holding->others))) {
        result = mark(self, index, holding->stream, holding->others);
        if (self->slot[index].state != RETIRING) return result;
        return ring_claim(&self->ring, holding, index, seq, claim_ended) | result;
    }
    enter(self, index, OUTLIVED, KEEPS);
    if (ring_claim(&self->ring, holding, index, seq, claim_ended) < 0) return -1;
    holding->unreached = become_due;
    if (!holding->tokens) become_due(holding);
    return result;
}
