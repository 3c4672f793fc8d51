/* See cell.h. */
#include "core/cell.h"
#include "core/clock.h"

#include <limits.h>
#include <sched.h>

/* A GPU's write wakes no futex, so a sleeper polls the value. It polls closely once the write has
 * been promised; otherwise the polling is only there for kernels and graph replays. */
#define SPIN 60e-6
#define SPIN_PROMISED 400e-6
#define SPIN_WRITTEN 2e-3 /* for a stream with a hand-off to finish: naps would slow each one */
#define SPIN_ALERTED 250e-6
#define NAP_SHORTEST 30e-6
#define NAP_LONGEST 10e-3
#define NAP_LONGEST_PROMISED 1e-3
#define LOOKS_PER_YIELD 64

void wake_rivals(int count, SharedCell *shared) {
    if (!atomic_load(&shared->rivals)) return;
    atomic_fetch_add(&shared->rival_wakes, 1);
    futex_wake_some(count, &shared->rival_wakes);
}

static void wake_with(int rivals, SharedCell *shared) {
    atomic_fetch_add(&shared->wakes, 1);
    if (atomic_load(&shared->sleepers)) futex_wake(&shared->wakes);
    wake_rivals(rivals, shared);
}

static void wake(SharedCell *shared) { wake_with(INT_MAX, shared); }

/* Reads the word before the verdict, so that a value written after a failure is never returned. */
uint64_t cell_value(const Cell *cell) {
    uint64_t value = atomic_load(cell->word);
    uint64_t verdict = atomic_load(&cell->shared->verdict);
    return verdict ? verdict & (POISON - 1) : value;
}

unsigned cell_failure(const Cell *cell) { return atomic_load(&cell->shared->verdict) >> 62; }
uint64_t cell_promised(const Cell *cell) { return atomic_load(&cell->shared->promised); }

static uint64_t raise_word(_Atomic uint64_t *word, uint64_t value) {
    uint64_t seen = atomic_load(word);
    while (seen < value && !atomic_compare_exchange_weak(word, &seen, value)) {}
    return seen;
}

uint64_t cell_raise(Cell *cell, _Atomic uint64_t *word, uint64_t value) {
    const uint64_t seen = raise_word(word, value);
    wake(cell->shared);
    return seen;
}

/* Which sleepers a word concerns. Its distance from the cell is the same in every process. */
static uint32_t kind_of(const SharedCell *shared, const _Atomic uint64_t *word) {
    return UINT32_C(1) << ((uintptr_t)word - (uintptr_t)shared) % 31;
}

void wake_for(SharedCell *shared, const _Atomic uint64_t *word) {
    atomic_fetch_add(&shared->wakes, 1);
    if (atomic_load(&shared->sleepers)) futex_wake_only(kind_of(shared, word), &shared->wakes);
}

void cell_promise_for(Cell *cell, uint64_t value, const _Atomic uint64_t *word) {
    raise_word(&cell->shared->promised, value);
    wake_for(cell->shared, word);
}

/* Wakes sleepers ahead of a promise, since waking takes about as long as preparing a message. */
void cell_alert(Cell *cell) {
    if (atomic_load(&cell->shared->sleepers)) wake(cell->shared);
}

void cell_promise(Cell *cell, uint64_t value) { cell_raise(cell, &cell->shared->promised, value); }

void cell_promise_one(Cell *cell, uint64_t value) {
    raise_word(&cell->shared->promised, value);
    wake_with(FEW_RIVALS, cell->shared);
}

void cell_fail(Cell *cell, unsigned cause) {
    uint64_t healthy = 0, value = atomic_load(cell->word);
    if (value >= POISON) value = POISON - 1;
    atomic_compare_exchange_strong(&cell->shared->verdict, &healthy, (uint64_t)cause << 62 | value);
    atomic_store(cell->word, POISON);
    wake(cell->shared);
}

/* On average, half a nap is lost: for a promised write, under 1% of the wait. */
double cell_nap(double waited, int promised) {
    const double span = waited / (promised ? 64 : 8);
    const double longest = promised ? NAP_LONGEST_PROMISED : NAP_LONGEST;
    return span < NAP_SHORTEST ? NAP_SHORTEST : span > longest ? longest : span;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Returns when the word has reached `value`, the cell has failed, or `budget` seconds have passed.
 * `waited` is how long earlier calls for the same wait have slept: polls get rarer with it. */
void cell_sleep(Cell *cell, uint64_t value, double budget, double waited) {
    SharedCell *shared = cell->shared;
    const double start = now();
    _Atomic uint64_t *word = cell->word;
    double since = start - waited;
    int promised = cell_promised(cell) >= value;
    for (;;) {
        uint32_t wakes = atomic_load(&shared->wakes);
        double time = now(), left = start + budget - time;
        if (atomic_load(word) >= value || cell_failure(cell) || left <= 0) return;
        if (!promised && cell_promised(cell) >= value) {
            promised = 1;
            since = time;
        }
        if (time - since < (promised ? SPIN_PROMISED : SPIN)) {
            for (int look = 0; look < LOOKS_PER_YIELD; look++, relax())
                if (atomic_load(word) >= value) return;
            sched_yield(); /* the writer may need this very core */
            continue;
        }
        const double span = cell_nap(time - since, promised);
        atomic_fetch_add(&shared->sleepers, 1);
        futex_sleep(&shared->wakes, wakes, span < left ? span : left);
        atomic_fetch_sub(&shared->sleepers, 1);
    }
}

int any_reached(const AwaitedWord *awaited, size_t count) {
    while (count--)
        if (atomic_load(awaited[count].word) >= awaited[count].value) return 1;
    return 0;
}

/* A writer leaves `rival_wakes` alone while it sees no rival, so one looks again once it counts. */
static void sleep_as_a_rival(SharedCell *shared, uint32_t wakes, double seconds) {
    atomic_fetch_add(&shared->rivals, 1);
    const uint32_t seen = atomic_load(&shared->rival_wakes);
    if (atomic_load(&shared->wakes) == wakes) futex_sleep(&shared->rival_wakes, seen, seconds);
    atomic_fetch_sub(&shared->rivals, 1);
}

void cell_sleep_for_any(Cell *cell, const AwaitedWord *awaited, size_t count, int of, double budget,
                        double waited) {
    SharedCell *shared = cell->shared;
    const double start = now();
    const int polled = of == STREAM_WORD;
    uint32_t kinds = 0;
    for (size_t i = 0; i < count; i++) kinds |= kind_of(shared, awaited[i].word);
    for (double since = start - waited, spin = polled ? SPIN_WRITTEN : SPIN;;) {
        const uint32_t wakes = atomic_load(&shared->wakes);
        const double time = now(), left = start + budget - time;
        if (any_reached(awaited, count) || cell_failure(cell) || left <= 0) return;
        if (time - since < spin) {
            for (size_t look = 0; look < LOOKS_PER_YIELD; look += count, relax())
                if (any_reached(awaited, count)) return;
            sched_yield();
            continue;
        }
        const double span = polled ? cell_nap(time - since, 1) : left;
        if (of == RIVALS_WORD) sleep_as_a_rival(shared, wakes, left);
        else {
            atomic_fetch_add(&shared->sleepers, 1);
            futex_sleep_as(kinds, &shared->wakes, wakes, time + (span < left ? span : left));
            atomic_fetch_sub(&shared->sleepers, 1);
        }
        if (!polled && atomic_load(&shared->wakes) != wakes && awaited->word == &shared->promised) {
            since = now(); /* it was alerted, so the promise is about to come */
            spin = SPIN_ALERTED;
        }
    }
}
