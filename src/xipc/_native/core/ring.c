/* See ring.h. */
#include "core/ring.h"

char *slot_header(_Atomic uint64_t *control, int slot) {
    return (char *)control + (size_t)HEADER_BYTES * (1 + (size_t)slot);
}

void row_release(_Atomic uint64_t *row, int slot, uint64_t ticket, uint64_t seq) {
    atomic_store(&row[TICKET(slot)], ticket);
    atomic_store(&row[RELEASED(slot)], seq);
}

int row_holds_up(_Atomic uint64_t *row, const Cell *done, int slot, uint64_t seq, int host_waits,
                 Awaited *awaited) {
    /* The promise is read before the row, so any release that this misses will raise it. */
    const uint64_t promised = cell_promised(done);
    const int released = promised == LEFT || atomic_load(&row[RELEASED(slot)]) >= seq;
    const uint64_t ticket = atomic_load(&row[TICKET(slot)]);
    if (released && cell_value(done) >= ticket) return 0;
    /* A dead receiver's kernels may read the slot until its process has exited. */
    if (cell_failure(done)) *awaited = (Awaited){0, 0};
    else if (!released || ticket > promised)
        *awaited = (Awaited){promised + (promised < UINT64_MAX), 1};
    else if (host_waits) *awaited = (Awaited){ticket, 0};
    else return 0;
    return 1;
}

int row_disarm(_Atomic uint64_t *row, int slots) {
    return atomic_load(&row[ARMED(slots)]) && atomic_exchange(&row[ARMED(slots)], 0);
}

void set_newest(_Atomic uint64_t *control, int slot, uint64_t seq) {
    atomic_store(&control[SLOT_SEQ + slot], seq);
    atomic_store(&control[NEWEST], seq << SLOT_BITS | (uint64_t)slot);
}

int row_claim(_Atomic uint64_t *row, _Atomic uint64_t *control, int slot, uint64_t seq) {
    const uint64_t before = atomic_exchange(&row[TICKET(slot)], HELD);
    if (atomic_load(&control[SLOT_SEQ + slot]) == seq) return 1;
    atomic_store(&row[TICKET(slot)], before);
    return 0;
}

int row_reads(_Atomic uint64_t *row, const Cell *done, int slot) {
    return atomic_load(&row[TICKET(slot)]) > cell_value(done);
}
