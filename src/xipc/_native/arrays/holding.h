/* Holding: the one owner of a message's bytes in this process, or an item's, a reply's or a
 * snapshot's.
 *
 * Every array that is made of those bytes refers to a token of the holding, and so does whatever a
 * framework derives from that array. `tokens` thus says whether anything can still reach them. When
 * the last token and the message have gone, and the holding's streams have finished the work that
 * they have then, `kept` is dropped. That is what gives the bytes back.
 *
 * A holding may go in a finaliser, so it calls no driver, and leaves its streams to the retirer. */
#pragma once

#include "arrays/dlpack.h"
#include "sync/stream.h"

/* Memory that is lent out piece by piece, and used again. */
typedef struct {
    PyObject_HEAD
    PyObject *storage;
    uint64_t ptr, tensor_ptr, nbytes; /* its start for streams and for tensors, and its size */
    Place place;
    char on_host, readonly;
} Lendable;

typedef struct Holding {
    PyObject_HEAD
    struct Holding *next, **link;
    Lendable *memory;
    uint64_t offset, nbytes;
    Stream *stream;
    PyObject *others; /* a list of more streams that may use the bytes, or NULL */
    PyObject *kept;
    Py_ssize_t tokens;
    unsigned born;
    char in_order; /* the bytes' next use follows `stream`, so only `others` are waited for */
    char reserved; /* a reservation's, still to be filled; set it before its array is made */
    /* If set, it is called as the last token goes. It may call no driver and no Python. */
    void (*unreached)(struct Holding *);
} Holding;

extern PyTypeObject *lendable_type, *holding_type;

/* Whether an array can still get at its bytes, or a stream other than its own. */
static inline int holding_is_reached(const Holding *holding) {
    return holding->tokens || (holding->others && PyList_Size(holding->others));
}

int is_held(uint64_t address); /* whether an array of any holding can reach it */

Holding *holding_new(Lendable *memory, uint64_t offset, uint64_t nbytes, Stream *stream,
                     PyObject *kept);
PyObject *holding_token(Holding *holding);
/* While its arrays are made ahead, and no user has them, no search should find it. */
void holding_hide(Holding *holding, int hidden);
int holding_rejoin(Holding *holding); /* puts `stream` behind the others, and forgets those */
/* For a caller that has made sure of the streams in its own way: drops `kept` now. */
void holding_settle(Holding *holding);
