/* Entry: one record of a queue, for as long as this process has it. See core/queue.h.
 *
 * Whatever becomes of the Python code around it, the record is given up when its entry is dropped.
 * That may happen in a finaliser, which calls no driver, so the retirer awaits the streams.
 *
 * Arrays do not refer to the entry, but to a holding. If any outlast the entry, the holding gets
 * another one, a keeper, which gives the room back when it is dropped. */
#pragma once

#include "arrays/holding.h"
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
    Holding *holding; /* if its room is lent in place */
    PyObject *why;    /* the text of the exception that has ended it, or will if it is dropped */
    PyObject *users;  /* of an item: Python asks them, if it is dropped */
    enum { ENDED, IS_NEW, WAITS, FILLS, HOLDS, ASKS, KEEPS } role;
    uint32_t record, units, attempt, arena;
    uint64_t start, nbytes;
    double patience, crowded_since;
    char is_request, replied, lendable, stuck; /* `stuck`: only kept arrays are in its way */
    char unreadable;                           /* so that no other consumer is given it */
    char superseded; /* its user has asked for another in its place; `seen` then starts afresh */
    char delivered, seen; /* Python has made its Item or Reply; the user has touched that */
};

extern PyTypeObject *entry_type;

Entry *entry_new(Board *board, Stream *stream);
void entry_assume(Entry *entry, int role, const Move *move);
