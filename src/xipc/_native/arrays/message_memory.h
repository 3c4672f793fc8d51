/* MessageMemory: shared memory that holds messages, as a channel's ring and a queue's arena do.
 *
 * Python's Area is built on a type that starts with these fields. C calls its `resolve`
 * and `track` when a call's framework or stream has changed. */
#pragma once

#include "arrays/dlpack.h"
#include "sync/stream.h"

typedef struct {
    PyObject_HEAD
    PyObject *storage;
    uint64_t ptr, tensor_ptr; /* its start, for streams and for tensors */
    Place place;
    char on_host;
    PyObject *framework, *resolved; /* the last answer of `resolve` */
    Stream *tracked;                /* the last stream that was passed to `track` */
} MessageMemory;

/* A call's stream and framework. The other fields are borrowed from the tuple `held`. */
typedef struct {
    PyObject *held, *maker, *exchange;
    Stream *stream;
} Route;

/* The usual message, before it is copied in: a few contiguous tensors on the memory's device. */
typedef struct {
    PyObject *body, *keepers;
    Route route;
    uint64_t nbytes;
    size_t count;
    Copy copies[MOST_COPIES]; /* as if the message were at address 0 */
} Tensors;

int memory_init(MessageMemory *memory, PyObject *fields);
void memory_clear(MessageMemory *memory);
int memory_route(MessageMemory *memory, PyObject *framework, PyObject *stream, Route *route);
int memory_track(MessageMemory *memory, Stream *stream);
int memory_makes_tensors(const MessageMemory *memory,
                         const Route *route); /* with no help from Python */
/* A list of tensors that hold `owner`; or None if the framework cannot take a layout as it is. */
PyObject *memory_tensors(const MessageMemory *memory, PyObject *owner, uint64_t start,
                         PyObject *exchange, PyObject *layouts, PyObject *offsets);

/* 1 if the leaves are the usual message. The caller must then call `tensors_clear`. */
int tensors_read(MessageMemory *memory, PyObject *skeleton, PyObject *leaves, PyObject *exchange,
                 Tensors *tensors);
int tensors_copy(const Tensors *tensors, uint64_t to, PyObject *retirer);
void tensors_clear(Tensors *tensors);
