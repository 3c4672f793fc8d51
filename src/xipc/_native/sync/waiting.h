/* The one way of waiting. A step never waits: it returns its result, or a list of blockers.
 *
 * A blocker is (cell, value, of), the arguments of a Watch. Those of one list share one futex. A
 * thread sleeps on them here, and an event loop in service/waiting.py. */
#pragma once

#include "sync/cell.h"

/* Appends a blocker to `list`, or to a new one if that is None. It takes over the list, and passes
 * on a NULL. `owner` keeps `shared` and `word` mapped. */
PyObject *add_blocker(PyObject *list, PyObject *owner, SharedCell *shared, _Atomic uint64_t *word,
                      uint64_t value, int of);
static inline int is_blocked(PyObject *answer) { return answer && PyList_CheckExact(answer); }

typedef PyObject *(*Attempt)(void *context);
/* The step's result, once it has one. `awaited` words the time-out. */
PyObject *until(Attempt step, Attempt awaited, void *context, const Deadline *deadline);
