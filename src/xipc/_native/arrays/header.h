/* Encoding and decoding a message's header. A reader copies what it takes from the shared pages. */
#pragma once

#include "binding.h"
#include "core/header.h"

/* `room` is that for the body and the meta together. */
int write_header(char *header, size_t room, PyObject *body, PyObject *meta);
int check_head(const Head *head, size_t room);
PyObject *encode_meta(PyObject *meta, Py_ssize_t body_bytes, size_t room);
PyObject *decode_meta(const char *bytes, Py_ssize_t size);
/* The last body that an end decoded. The next message often has the same. */
typedef struct {
    PyObject *encoded, *contents;
    uint64_t nbytes;
    int repeated; /* it was the same as the body before it */
} LastBody;
/* (layouts, offsets, skeleton), if every array lies within `nbytes`. */
PyObject *decode_body(LastBody *last, const char *bytes, size_t size, uint64_t nbytes);
