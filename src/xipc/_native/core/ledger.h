/* A ledger: shared 32-bit values that many processes change in whole steps, with no lock.
 *
 * A step reads the ledger and collects its changes in private. It then writes them to its process's
 * log, and takes effect by one compare-and-swap of `head`, which fails if another step came first.
 * Whoever finds a step in `head` that has not been carried out does so from that log. A process
 * that dies or is stopped at any instruction therefore holds up nobody, and leaves nothing half
 * done.
 *
 * Each value shares a 64-bit word with a count of its changes, and is changed by compare-and-swap.
 * So a helper that was stopped, and goes on long afterwards, changes nothing.
 *
 * A step may see a mixture of old and new values, or damage. It must survive any: it is run again
 * if `head` has moved, and otherwise `broken` is reported. Each writer has one log, and so must
 * take one step at a time. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define LOG_LENGTH 64
#define MOST_WRITERS 256
#define BROKEN (-1)

#define UNDONE(head) ((uint32_t)((head) & 0xff))
#define WRITER(head) ((head) >> 8 & 0xff)
#define INDEX(change) ((uint32_t)((change) >> 32))

typedef struct {
    _Atomic uint64_t change; /* index << 32 | value */
    _Atomic uint64_t before; /* the word that it replaces */
} Logged;

typedef struct {
    _Atomic uint64_t *head; /* steps so far << 16 | writer << 8 | changes yet to be carried out */
    _Atomic uint64_t *words;
    Logged (*logs)[LOG_LENGTH]; /* one for each writer */
    uint32_t size, writer;
} Ledger;

typedef struct {
    uint64_t change, before;
} Change;

typedef struct {
    const Ledger *ledger;
    int64_t fuel; /* reads that are left, so that a cycle in a list ends */
    int broken;
    uint32_t count;
    Change changes[LOG_LENGTH];
} Step;

uint32_t ledger_get(Step *step, uint32_t index); /* 0 once the step is broken */
void ledger_set(Step *step, uint32_t index, uint32_t value);
void ledger_add(Step *step, uint32_t index, int32_t amount);
/* To two words, the low half first. */
void ledger_add_wide(Step *step, uint32_t index, int64_t amount);

/* What `body` returned in the run that counted, or BROKEN. */
int ledger_step(const Ledger *ledger, int (*body)(Step *, void *), void *argument);
