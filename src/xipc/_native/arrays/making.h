/* Making a framework's arrays over a holding's bytes.
 *
 * Each array is made by the first of these that takes it: the route's exchange API, its
 * `from_dlpack`, or Python's `held_array`. That one makes an xipc.Array, has the framework convert
 * it with every check, and words the errors. */
#pragma once

#include "arrays/holding.h"
#include "arrays/message_memory.h"
#include "sync/deadline.h"

/* A list of arrays, at `offsets` from the holding's start. The caller has checked that they fit. */
PyObject *make_arrays(Holding *holding, const Route *route, PyObject *layouts, PyObject *offsets,
                      const Deadline *deadline);
/* Whether its arrays neither wait nor read when they are made, so that their bytes may come later.
 */
int can_make_ahead(const Route *route, const Lendable *memory);
