/* MessageMemory: shared memory that holds messages, as a channel's ring and a queue's arena do.
 *
 * A message is contiguous arrays in that memory, and a header in host memory: a body, which gives
 * their shapes and the tree around them, and the user's meta. Both are a released format: see
 * docs/formats.md.
 *
 * Python's Area is built on a type that starts with these fields. C calls its `resolve`
 * and `track` when a call's framework or stream has changed. */
#ifndef XIPC_MESSAGE_MEMORY_H
#define XIPC_MESSAGE_MEMORY_H

#include "native.h"

typedef struct {
    PyObject_HEAD
    PyObject *storage;
    uint64_t ptr, tensor_ptr; /* its start, for streams and for tensors */
    Place place;
    char on_host;
    PyObject *framework, *resolved; /* the last answer of `resolve` */
    Stream *tracked;                /* the last that `track` was told of */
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

/* header.c */

#define HEADER_BYTES (256 * 1024)
#define HEADER_ROOM (HEADER_BYTES - sizeof(Head))

typedef struct {
    uint32_t form, body, meta;
} Head;

/* `room` is that for the body and the meta together. */
int write_header(char *header, size_t room, uint32_t form, PyObject *body, PyObject *meta);
int check_head(const Head *head, size_t room);
PyObject *encode_meta(PyObject *meta, Py_ssize_t body_bytes, size_t room);
PyObject *decode_meta(const char *bytes, Py_ssize_t size);
/* Messages often have the same shapes as the one before, so an end keeps the last that it decoded.
 */
typedef struct {
    PyObject *encoded, *contents;
    uint64_t nbytes;
    int repeated; /* whether that one was like the one before it */
} LastBody;
/* (layouts, offsets, skeleton), if every array lies within `nbytes`. */
PyObject *decode_body(LastBody *last, const char *bytes, size_t size, uint64_t nbytes);

#endif
