/* MessageMemory: shared memory that holds messages, as a channel's ring and a queue's arena do.
 *
 * Python's Area is built on a type that starts with these fields. C calls its `resolve`,
 * `track` and `source_of` when a call's framework, stream or class of array has changed. */
#pragma once

#include "arrays/dlpack.h"
#include "sync/stream.h"

/* A call's framework and stream, as `resolve` gives them. */
typedef struct {
    PyObject_HEAD
    PyObject *maker, *exchange, *from_dlpack; /* each may be None: see making.h */
    Stream *stream;
    /* It holds for the same framework and no named stream, until the current stream changes. */
    int reusable;
    PyObject *current; /* gives that stream's handle; with None, the exchange does, or it is 0 */
} Route;

extern PyTypeObject *route_type;

typedef struct {
    PyObject_HEAD
    Place place;
    char on_host, is_set_up;
    PyObject *framework; /* for which `resolved` holds */
    Route *resolved;
    Py_ssize_t modules; /* how many had been imported then; another may be a framework */
    PyObject *array_class, *source; /* the last that was sent, and its Source or None */
    Stream *tracked;                /* the last stream that was passed to `track` */
} MessageMemory;

/* The usual message, before it is copied in: a few contiguous arrays of one framework, on the
 * memory's device. */
typedef struct {
    PyObject *body, *keepers, *source;
    Route *route;
    uint64_t nbytes;
    size_t count;
    char may_move, foreign;   /* as the source says */
    Copy copies[MOST_COPIES]; /* as if the message were at address 0 */
} Tensors;

int memory_init(MessageMemory *memory, PyObject *fields); /* a dict */
void memory_clear(MessageMemory *memory);
Route *memory_route(MessageMemory *memory, PyObject *framework, PyObject *stream);
int memory_track(MessageMemory *memory, Stream *stream);

/* (pointers, layouts, keepers), or None unless they are the usual message's leaves. */
PyObject *leaves_read(PyObject *source, PyObject *leaves, Place place);
/* 1 if the leaves are the usual message. The caller must then call `tensors_clear`. */
int tensors_read(MessageMemory *memory, PyObject *skeleton, PyObject *leaves, Tensors *tensors);
int tensors_copy(const Tensors *tensors, uint64_t to, PyObject *retirer);
void tensors_clear(Tensors *tensors);
