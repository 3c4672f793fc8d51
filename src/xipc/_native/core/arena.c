/* See arena.h. */
#include "core/arena.h"

typedef struct {
    uint64_t start, end;
} Span;

int arena_of(Step *step, uint32_t record) { return record > QUEUE(step)->items; }

uint32_t linked_at(Step *step, uint32_t index) {
    const uint32_t record = ledger_get(step, index);
    return (step->broken |= record > 2 * QUEUE(step)->items) ? 0 : record;
}

void list_insert(Step *step, uint32_t list, int links, uint32_t after, uint32_t record) {
    const uint32_t forward = after ? OF(after, links + 1) : list, next = linked_at(step, forward);
    ledger_set(step, OF(record, links), after);
    ledger_set(step, OF(record, links + 1), next);
    ledger_set(step, forward, record);
    ledger_set(step, next ? OF(next, links) : list + 1, record);
}

void list_append(Step *step, uint32_t list, uint32_t record) {
    list_insert(step, list, BEFORE, linked_at(step, list + 1), record);
}

void list_remove(Step *step, uint32_t list, int links, uint32_t record) {
    const uint32_t before = linked_at(step, OF(record, links)),
                   after = linked_at(step, OF(record, links + 1));
    ledger_set(step, before ? OF(before, links + 1) : list, after);
    ledger_set(step, after ? OF(after, links) : list + 1, before);
}

void set_status(Step *step, uint32_t record, uint32_t state, uint32_t holder, int marked) {
    ledger_set(step, OF(record, STATUS), holder << 16 | (uint32_t)marked << 8 | state);
}

static uint64_t end_of(Step *step, uint32_t record) {
    return record
               ? (uint64_t)ledger_get(step, OF(record, START)) + ledger_get(step, OF(record, UNITS))
               : 0;
}

/* A gap for the record that lies outside `kept`: where it starts, and the record below it. */
static int find_gap(Step *step, uint32_t record, Span kept, uint32_t *start, uint32_t *lower) {
    const int arena = arena_of(step, record);
    const uint64_t capacity = QUEUE(step)->capacity[arena],
                   units = ledger_get(step, OF(record, UNITS));
    const uint32_t rover = linked_at(step, OF_ARENA(arena, ROVER));
    if (ledger_get(step, OF_ARENA(arena, USED)) + units > capacity) return 0;
    uint32_t below = rover;
    do {
        const uint32_t above =
            linked_at(step, below ? OF(below, HIGHER) : OF_ARENA(arena, PLACED_LIST));
        uint64_t low = end_of(step, below);
        if (low < kept.end && low + units > kept.start) low = kept.end;
        if (low + units <= capacity &&
            (!above || low + units <= ledger_get(step, OF(above, START)))) {
            *start = (uint32_t)low;
            *lower = below;
            return 1;
        }
        below = above;
    } while (below != rover && !step->broken);
    return 0;
}

/* Where to keep `units` free for the first waiter. It avoids records that are being filled or are
 * taken, if it can, since users may hold those for any length of time. */
static uint32_t choose_window(Step *step, int arena, uint64_t units) {
    const uint64_t capacity = QUEUE(step)->capacity[arena];
    uint64_t low = 0;
    for (uint32_t record = linked_at(step, OF_ARENA(arena, PLACED_LIST));
         record && low + units > ledger_get(step, OF(record, START));
         record = linked_at(step, OF(record, HIGHER))) {
        const uint32_t state = STATE(ledger_get(step, OF(record, STATUS)));
        if (state == FILLING || state == TAKEN) low = end_of(step, record);
    }
    return (uint32_t)(low + units <= capacity ? low : capacity - units);
}

static Span window_of(Step *step, int arena, uint32_t waiter) {
    const uint64_t units = ledger_get(step, OF(waiter, UNITS));
    if (ledger_get(step, OF_ARENA(arena, WINDOW_FOR)) != waiter) {
        ledger_set(step, OF_ARENA(arena, WINDOW), choose_window(step, arena, units));
        ledger_set(step, OF_ARENA(arena, WINDOW_FOR), waiter);
        ledger_set(step, OF_ARENA(arena, WINDOWS),
                   ledger_get(step, OF_ARENA(arena, WINDOWS)) % INT32_MAX + 1);
    }
    const uint64_t start = ledger_get(step, OF_ARENA(arena, WINDOW));
    return (Span){start, start + units};
}

void stop_waiting(Step *step, uint32_t record) {
    const int arena = arena_of(step, record);
    list_remove(step, OF_ARENA(arena, WAITING_LIST), BEFORE, record);
    if (ledger_get(step, OF_ARENA(arena, WINDOW_FOR)) == record)
        ledger_set(step, OF_ARENA(arena, WINDOW_FOR), 0);
}

/* Unlists a first waiter that has left its room unused too long: it must be stopped or dead. */
static void pass_over(Step *step, Move *move, int arena) {
    const uint32_t waiter = linked_at(step, OF_ARENA(arena, WINDOW_FOR));
    if (!waiter || ledger_get(step, OF_ARENA(arena, WINDOWS)) != move->overdue) return;
    stop_waiting(step, waiter);
    set_status(step, waiter, UNLISTED, HOLDER(ledger_get(step, OF(waiter, STATUS))), 0);
    move->found.for_producers = 1;
}

/* Makes a record that waits FILLING if it can, and else lists it among the waiters. */
int find_room(Step *step, Move *move, uint32_t record) {
    const int arena = arena_of(step, record);
    if (move->overdue) pass_over(step, move, arena);
    const uint32_t status = ledger_get(step, OF(record, STATUS)),
                   units = ledger_get(step, OF(record, UNITS));
    uint32_t first = linked_at(step, OF_ARENA(arena, WAITING_LIST)), start = 0, lower = 0;
    if (first == record || !units) first = 0;
    const Span kept = first ? window_of(step, arena, first) : (Span){0, 0};
    if (units && !find_gap(step, record, kept, &start, &lower)) {
        if (STATE(status) == UNLISTED) list_append(step, OF_ARENA(arena, WAITING_LIST), record);
        set_status(step, record, WAITING, HOLDER(status), 0);
        if (first && find_gap(step, first, (Span){0, 0}, &start, &lower))
            move->found.idle_window = ledger_get(step, OF_ARENA(arena, WINDOWS));
        return 0;
    }
    if (STATE(status) == WAITING) {
        stop_waiting(step, record);
        move->found.for_producers = 1;
    }
    if (units) {
        list_insert(step, OF_ARENA(arena, PLACED_LIST), LOWER, lower, record);
        ledger_set(step, OF_ARENA(arena, ROVER), record);
        ledger_add(step, OF_ARENA(arena, USED), (int32_t)units);
    }
    ledger_set(step, OF(record, START), start);
    set_status(step, record, FILLING, HOLDER(status), 0);
    return 1;
}

void give_up_room(Step *step, uint32_t record) {
    const int arena = arena_of(step, record);
    const uint32_t units = ledger_get(step, OF(record, UNITS));
    if (!units) return;
    if (ledger_get(step, OF_ARENA(arena, ROVER)) == record)
        ledger_set(step, OF_ARENA(arena, ROVER), ledger_get(step, OF(record, LOWER)));
    list_remove(step, OF_ARENA(arena, PLACED_LIST), LOWER, record);
    ledger_add(step, OF_ARENA(arena, USED), -(int32_t)units);
}
