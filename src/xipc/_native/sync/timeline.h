/* Raising a cell's value, and waiting for it, in a stream's order.
 *
 * A write is first submitted and then promised. A peer makes its stream wait only for a value that
 * has been promised, so that wait always follows its write.
 *
 * An idle stream has no work for a write to follow, so the host stores the value instead. It does
 * so only while no stream's write to the word is pending, in any process: that write would land
 * later, and lower the word. */
#pragma once

#include "sync/cell.h"
#include "sync/stalls.h"
#include "sync/stream.h"

typedef struct {
    PyObject_HEAD
    PyObject *cell_object;
    Cell *cell;
    uint64_t ptr;     /* where streams reach the word */
    uint64_t written; /* the highest value that this process has asked a stream to write */
    int writing;      /* threads that are enqueueing a write */
    char relayed;     /* streams cannot wait on the word itself */
    char host_waits;  /* nor on a relay's word, so the host waits */
    Waits waits;
} Timeline;

extern PyTypeObject *timeline_type;

enum { MAYBE_IDLE, BUSY };
/* IS_IDLE if the stream had no work for the write to follow, and so got none; else IS_BUSY. */
int write_unless_idle(Stream *stream, uint64_t ptr, uint64_t value, int state);
/* As that, but a capture is no error: it gives IS_CAPTURING, and writes nothing. */
int write_unless_capturing(Stream *stream, uint64_t ptr, uint64_t value, int state);
int stream_copy(Stream *stream, const Copy *copies, size_t count); /* it refuses a capture */
int timeline_submit(Timeline *timeline, Stream *stream, uint64_t value, int state);
