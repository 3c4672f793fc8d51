/* See ring.h. */
#include "core/ring.h"
#include "core/clock.h"

void post_slot(RingControl *control, int slot, uint64_t seq, uint32_t form, int readers) {
    SlotWords *words = &control->slots[slot];
    /* The promise that follows is what publishes these. */
    atomic_store_explicit(&words->form, form, memory_order_relaxed);
    atomic_store_explicit(&words->lent, readers > 1 ? TO_MANY : UNLENT, memory_order_relaxed);
    atomic_store_explicit(&words->time, now(), memory_order_relaxed);
    atomic_store_explicit(&words->seq, seq, memory_order_release);
    atomic_store_explicit(&control->order[seq % POOL_SLOTS], (uint16_t)slot, memory_order_release);
}

void prefetch_slot(const RingControl *control, int slot, uint64_t seq, const char *header) {
    __builtin_prefetch(&control->order[seq % POOL_SLOTS]);
    __builtin_prefetch(&control->slots[slot]);
    __builtin_prefetch(header);
}

int phase_in(const Row *row, int slot, uint64_t seq) {
    const uint64_t use = atomic_load(&row->uses[slot]);
    return use <= USE(seq, UNREAD)    ? UNREAD
           : use < USE(seq, RETURNED) ? (int)(use - USE(seq, UNREAD))
                                      : RETURNED;
}

int row_disarm(Row *row) { return atomic_load(&row->armed) && atomic_exchange(&row->armed, 0); }

int slot_of(const RingControl *control, uint64_t seq) {
    const int slot = atomic_load(&control->order[seq % POOL_SLOTS]);
    return slot < POOL_SLOTS && atomic_load(&control->slots[slot].seq) == seq ? slot : -1;
}

int claim_slot(Row *row, RingControl *control, int slot, uint64_t seq) {
    const uint64_t before = atomic_exchange(&row->uses[slot], USE(seq, HAS));
    if (atomic_load(&control->slots[slot].seq) == seq) return 1;
    atomic_store(&row->uses[slot], before);
    return 0;
}

uint32_t borrow_slot(RingControl *control, int slot, uint32_t wanted) {
    _Atomic uint32_t *word = &control->slots[slot].lent;
    uint32_t lent = atomic_load(word); /* so that many receivers need not fight for the line */
    if (lent == UNLENT && atomic_compare_exchange_strong(word, &lent, wanted)) return wanted;
    return lent == TO_MANY ? TO_MANY : UNLENT;
}

void note_progress(Row *row, uint64_t next, uint64_t got, uint64_t dropped) {
    atomic_store_explicit(&row->got, got, memory_order_relaxed);
    atomic_store_explicit(&row->dropped, dropped, memory_order_relaxed);
    atomic_store_explicit(&row->next, next, memory_order_release);
}

void set_phase(Row *row, Cell *done, int slot, uint64_t seq, int phase) {
    atomic_store(&row->uses[slot], USE(seq, phase));
    note_change_of_row(done);
}

void note_change_of_row(Cell *done) { cell_raise(done, done->word, cell_value(done) + 1); }
