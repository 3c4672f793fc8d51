/* Keeping stream waits apart from the driver calls that they stall: frees, and loading a kernel.
 *
 * A stalled call holds the driver's lock, so the thread that was to end the wait may never get to.
 * Each side looks for the other and announces itself in one step, under the GIL, so they never both
 * go ahead.
 *
 * The retirer's marker on the default stream is kept from following a blocking stream's wait: it
 * would hold up every other blocking stream, and the wait's writer may be among them. The retirer
 * has no GIL, so for these two the one step is under `mutex`. */
#pragma once

#include "core/cell.h"
#include "sync/deadline.h"
#include "sync/stream.h"

/* What this process's streams wait for on one cell. */
typedef struct Waits {
    struct Waits *next, **link; /* in the list of those that may be pending */
    Cell *cell;
    _Atomic uint64_t awaited; /* the highest value that a stream was asked to wait for */
    uint64_t awaited_early;   /* the highest such wait that came before its write */
    char stalls;              /* a wait on it can stall the driver */
    char blocking;            /* a waiting stream blocks the default one */
} Waits;

int stall_setup(void);
int announce_wait(Waits *waits, Stream *stream, uint64_t value, const Deadline *deadline);
void forget_waits(Waits *waits);
/* These bracket a marker on the default stream, and need no GIL. `begin` gives 0 while a blocking
 * stream waits for a signal; otherwise no such wait can start until `end`. */
int begin_marking_default(void);
void end_marking_default(void);
