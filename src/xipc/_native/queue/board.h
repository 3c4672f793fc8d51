/* Board: one member's view of a queue. See core/queue.h.
 *
 * No call here waits. One that cannot go on returns a list of what to wait for, and Python sleeps
 * on that, in a thread or in an event loop. A move neither releases the GIL nor calls Python, so
 * threads need no turns, and Ctrl-C falls before it or after it. */
#pragma once

#include "arrays/header.h"
#include "core/moves.h"

/* One member's view of the queue. */
typedef struct {
    PyObject_HEAD
    Queue queue;
    PyObject *kept, *retirer;
    uint64_t marks_ptr; /* for streams */
    struct Entry *entries,
        *unreached; /* borrowed. The second are keepers whose arrays have gone. */
    unsigned born, holding, retries;
    unsigned live;           /* how many records and requests its entries have */
    unsigned char overflows; /* a bit for each arena whose overflow Python has mapped */
    char closed, lasting;    /* `lasting`: the arenas outlive the owner */
    char sealed;             /* it will change the pages no more, so its number may go to another */
    char superseded; /* the member has joined the next owner, and waits for no more items here */
    struct {
        uint32_t window;
        double since;
    } idle[2];
    struct Holdout {
        uint32_t window, record;
        double since, patience;
    } holdout[2]; /* see core/arena.h */
    LastBody last;
} Board;

int as_item_count(PyObject *object, void *out); /* an "O&" converter to uint32_t */
int board_check(Board *board);
int board_move(Board *board, Move *move); /* raises for the results from SHUT on */
int board_orphaned(const Board *board);
int board_check_owner(Board *board, int would_wait);
/* The arguments of a Watch for `word` of that cell passing `seen`, and for each awaited mark. */
PyObject *board_blockers(Board *board, SharedCell *cell, _Atomic uint64_t *word, uint64_t seen,
                         int of, const Move *move);
