/* The retirer: holding things until their streams have finished the work that they have now.
 *
 * Any thread puts an item in, even from a finaliser: that takes no lock and calls no driver. One
 * thread takes the items in batches, and follows each stream of a batch once, without the GIL. When
 * an item's streams are through, it ends the item's shared lease at once. Letting go of the rest
 * needs the GIL. The next send or import does that in passing; if none comes, or the item is to be
 * handed back to Python, the thread does. Items that are through together go in the order put in.
 *
 * Between batches the thread naps. Only when it has had nothing to do for a while does it sleep on
 * the futex, so a steady flow of items costs their owners no system call. */
#pragma once

#include "sync/stream.h"

extern PyTypeObject *retirer_type;

/* Tells it the type of the leases that it is to end, and how to end one without the GIL. */
void retirer_ends_claims(PyTypeObject *type, void (*end)(PyObject *claim));
int retire_after(PyObject *retirer, Stream *stream, PyObject *kept);
/* For little memory that nobody waits for. It may wait 20 ms for a send to drop it, as the thread's
 * taking the GIL would hold up a program that is busy launching kernels. */
int retire_at_leisure(PyObject *retirer, Stream *stream, PyObject *kept);
void retire_claim(PyObject *retirer, Stream *stream, PyObject *kept, PyObject *claim);
/* Drops the finished items, so that its thread need not take the GIL. */
void retirer_dispose(PyObject *retirer);
