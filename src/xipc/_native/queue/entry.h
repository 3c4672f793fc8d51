/* Entry: one record of a queue, for as long as this process has it. See core/queue.h.
 *
 * Whatever becomes of the Python code around it, the record is given up when its entry is dropped.
 * That may happen in a finaliser, which calls no driver, so the retirer awaits the streams. */
#pragma once

#include "queue/board.h"
#include "sync/stream.h"

typedef struct Entry Entry;
struct Entry {
    PyObject_HEAD
    Entry *next, **link;
    Board *board;
    Entry *parent; /* a reply's request, while the reply is being made */
    Entry *child;  /* borrowed: a request's latest reply */
    Stream *stream;
    PyObject *others; /* a list of more streams that have work on its bytes */
    enum { ENDED, IS_NEW, WAITS, FILLS, HOLDS, ASKS } role;
    uint32_t record, units, attempt;
    uint64_t start, nbytes;
    char is_request, replied;
    char delivered, seen; /* Python has made its Item or Reply; the user has touched that */
};

extern PyTypeObject *entry_type;

Entry *entry_new(Board *board, Stream *stream);
void entry_assume(Entry *entry, int role, const Move *move);
