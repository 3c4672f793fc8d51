/* Taking steps in a ledger. See ledger.h. */
#include "core/ledger.h"

static Change *change_of(Step *step, uint32_t index) {
    for (uint32_t i = 0; i < step->count; i++)
        if (INDEX(step->changes[i].change) == index) return &step->changes[i];
    return NULL;
}

uint32_t ledger_get(Step *step, uint32_t index) {
    if ((step->broken |= index >= step->ledger->size || --step->fuel < 0)) return 0;
    const Change *own = change_of(step, index);
    return (uint32_t)(own ? own->change : atomic_load(&step->ledger->words[index]));
}

void ledger_set(Step *step, uint32_t index, uint32_t value) {
    if ((step->broken |= index >= step->ledger->size)) return;
    Change *own = change_of(step, index);
    if (!own) {
        const uint64_t before = atomic_load(&step->ledger->words[index]);
        if ((uint32_t)before == value || (step->broken |= step->count == LOG_LENGTH)) return;
        own = &step->changes[step->count++];
        own->before = before;
    }
    own->change = (uint64_t)index << 32 | value;
}

void ledger_add(Step *step, uint32_t index, int32_t amount) {
    ledger_set(step, index, ledger_get(step, index) + (uint32_t)amount);
}

static uint64_t ledger_get_wide(Step *step, uint32_t index) {
    return (uint64_t)ledger_get(step, index + 1) << 32 | ledger_get(step, index);
}

void ledger_add_wide(Step *step, uint32_t index, int64_t amount) {
    const uint64_t sum = ledger_get_wide(step, index) + (uint64_t)amount;
    ledger_set(step, index, (uint32_t)sum);
    ledger_set(step, index + 1, (uint32_t)(sum >> 32));
}

static void carry_out(const Ledger *ledger, uint64_t head, const Change *changes, uint32_t count) {
    for (const Change *next = changes; next < changes + count; next++) {
        uint64_t before = next->before;
        const uint64_t after = ((before >> 32) + 1) << 32 | (uint32_t)next->change;
        if (INDEX(next->change) < ledger->size)
            atomic_compare_exchange_strong(&ledger->words[INDEX(next->change)], &before, after);
    }
    atomic_compare_exchange_strong(ledger->head, &head, head - UNDONE(head));
}

/* Carries out another writer's step. A log is reused only after `head` has moved, so the copy is
 * whole if `head` is unchanged. */
static void help(const Ledger *ledger, uint64_t head) {
    const uint32_t count = UNDONE(head) < LOG_LENGTH ? UNDONE(head) : LOG_LENGTH;
    Logged *log = ledger->logs[WRITER(head)];
    Change changes[LOG_LENGTH];
    for (uint32_t i = 0; i < count; i++)
        changes[i] = (Change){atomic_load(&log[i].change), atomic_load(&log[i].before)};
    if (atomic_load(ledger->head) == head) carry_out(ledger, head, changes, count);
}

static int commit(const Ledger *ledger, uint64_t head, const Step *step) {
    Logged *log = ledger->logs[ledger->writer];
    for (uint32_t i = 0; i < step->count; i++) {
        atomic_store_explicit(&log[i].change, step->changes[i].change, memory_order_release);
        atomic_store_explicit(&log[i].before, step->changes[i].before, memory_order_release);
    }
    const uint64_t ours = ((head >> 16) + 1) << 16 | ledger->writer << 8 | step->count;
    if (!atomic_compare_exchange_strong(ledger->head, &head, ours)) return 0;
    carry_out(ledger, ours, step->changes, step->count);
    return 1;
}

int ledger_step(const Ledger *ledger, int (*body)(Step *, void *), void *argument) {
    for (Step step;;) {
        const uint64_t head = atomic_load(ledger->head);
        if (UNDONE(head)) {
            help(ledger, head);
            continue;
        }
        step.ledger = ledger;
        step.fuel = 8 * (int64_t)ledger->size;
        step.broken = step.count = 0;
        const int result = body(&step, argument);
        if (step.count && !step.broken ? commit(ledger, head, &step)
                                       : atomic_load(ledger->head) == head)
            return step.broken ? BROKEN : result;
    }
}
