/* MessageMemory: shared memory that holds messages, as a channel's ring and a queue's arena do.
 *
 * Python's Area is built on a type that starts with these fields. C calls its `resolve`
 * and `track` when a call's framework or stream has changed. */
#pragma once

#include "arrays/dlpack.h"
#include "sync/stream.h"

/* A call's framework and stream, as `resolve` gives them. */
typedef struct {
    PyObject_HEAD
    PyObject *maker, *exchange; /* each may be None */
    Stream *stream;
    /* It holds for the same framework and no named stream, until the current stream changes. */
    int reusable;
} Route;

extern PyTypeObject *route_type;

typedef struct {
    PyObject_HEAD
    Place place;
    char on_host, is_set_up;
    PyObject *framework; /* for which `resolved` holds */
    Route *resolved;
    Stream *tracked; /* the last stream that was passed to `track` */
} MessageMemory;

/* The usual message, before it is copied in: a few contiguous tensors on the memory's device. */
typedef struct {
    PyObject *body, *keepers;
    Route *route;
    uint64_t nbytes;
    size_t count;
    Copy copies[MOST_COPIES]; /* as if the message were at address 0 */
} Tensors;

int memory_init(MessageMemory *memory, PyObject *fields); /* a dict */
void memory_clear(MessageMemory *memory);
Route *memory_route(MessageMemory *memory, PyObject *framework, PyObject *stream);
int memory_track(MessageMemory *memory, Stream *stream);

/* 1 if the leaves are the usual message. The caller must then call `tensors_clear`. */
int tensors_read(MessageMemory *memory, PyObject *skeleton, PyObject *leaves, PyObject *exchange,
                 Tensors *tensors);
int tensors_copy(const Tensors *tensors, uint64_t to, PyObject *retirer);
void tensors_clear(Tensors *tensors);
