/* Keeping stream waits apart from the driver calls that they stall: frees, and loading a kernel.
 *
 * A stalled call holds the driver's lock, so the thread that was to end the wait may never get to.
 * Each side looks for the other and announces itself in one step, under the GIL, so they never both
 * go ahead.
 *
 * The retirer's marker on the default stream is kept from following a blocking stream's wait: it
 * would hold up every other blocking stream, and the wait's writer may be among them. The retirer
 * has no GIL, so for these two the one step is under `mutex`. */
#include "native.h"

#include <pthread.h>

#define CALL_TIME 0.25 /* however short the time-out, an ordinary free gets to finish */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Timeline *awaited;
static int callers;              /* calls under way that a wait would stall */
static int arriving;             /* waits that are about to be pending, and so keep new calls out */
static _Atomic uint64_t marking; /* the thread that is putting a marker on the default stream */
static _Thread_local int own_calls; /* a finaliser can run inside a call */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void unlist(Timeline *timeline) {
    if (!timeline->link) return;
    *timeline->link = timeline->next;
    if (timeline->next) timeline->next->link = timeline->link;
    timeline->link = NULL, timeline->blocking = 0;
}

static int settled(const Cell *cell, uint64_t value) {
    return cell_value(cell) >= value || cell_failure(cell);
}

/* With `mutex` held. */
static int find_pending(int only_blocking) {
    int found = 0;
    for (Timeline *timeline = awaited, *next; timeline && !found; timeline = next) {
        next = timeline->next;
        if (settled(timeline->cell, atomic_load(&timeline->awaited))) unlist(timeline);
        else found = timeline->blocking || !only_blocking;
    }
    return found;
}

static int any_pending(void) {
    lock();
    const int found = find_pending(0);
    unlock();
    return found;
}

int begin_marking_default(void) {
    lock();
    const int clear = !find_pending(1);
    if (clear) atomic_store(&marking, this_thread());
    unlock();
    return clear;
}

void end_marking_default(void) { atomic_store(&marking, 0); }

void forget_waits(Timeline *timeline) {
    lock();
    unlist(timeline);
    unlock();
}

/* At exit the other threads never return, so nothing waits for them. */
static int others_are_calling(void) { return callers > own_calls && Py_IsInitialized(); }

static int in_the_way(const Cell *cell, uint64_t value, int blocking) {
    const uint64_t marker = blocking ? atomic_load(&marking) : 0;
    return (others_are_calling() || (marker && marker != this_thread() && Py_IsInitialized())) &&
           !settled(cell, value);
}

static int see_callers_out(const Cell *cell, uint64_t value, int blocking,
                           const Deadline *deadline) {
    Deadline patience = *deadline;
    if (deadline_left(deadline, 2 * CALL_TIME) <= CALL_TIME)
        patience = (Deadline){now(), CALL_TIME};
    int result = 0;
    arriving++;
    for (double start = now(); !result && in_the_way(cell, value, blocking);) {
        if (!deadline_left(&patience, SLICE)) {
            result = timed_out(&patience, PyUnicode_FromString("the driver to finish a free"));
            break;
        }
        Py_BEGIN_ALLOW_THREADS
        nap(cell_nap(now() - start, 1));
        Py_END_ALLOW_THREADS
        result = PyErr_CheckSignals();
    }
    arriving--;
    return result;
}

/* Makes a wait count as pending, once no call that it would stall is under way. */
int announce_wait(Timeline *timeline, Stream *stream, uint64_t value, const Deadline *deadline) {
    const int blocking = stream_blocks(stream);
    if (blocking < 0) return -1;
    for (lock(); in_the_way(timeline->cell, value, blocking); lock()) {
        unlock();
        if (see_callers_out(timeline->cell, value, blocking, deadline) < 0) return -1;
    }
    if (value > atomic_load(&timeline->awaited)) {
        atomic_store(&timeline->awaited, value);
        if (cell_promised(timeline->cell) < value) timeline->awaited_early = value;
    }
    if (!timeline->link && timeline->stalls) {
        if ((timeline->next = awaited)) awaited->link = &timeline->next;
        awaited = timeline, timeline->link = &awaited;
    }
    timeline->blocking |= (char)blocking;
    unlock();
    return 0;
}

static PyObject *unless_streams_wait(PyObject *module, PyObject *call) {
    if (arriving || any_pending()) Py_RETURN_FALSE;
    callers++, own_calls++;
    int result = discard(PyObject_CallNoArgs(call));
    callers--, own_calls--;
    return result < 0 ? NULL : Py_NewRef(Py_True);
}

static PyObject *driver_may_stall(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(others_are_calling());
}

static void forget_in_child(void) {
    while (awaited) unlist(awaited);
    callers = own_calls, arriving = 0, marking = 0;
    unlock();
}

int stall_setup(void) { return pthread_atfork(lock, unlock, forget_in_child); }

PyMethodDef stall_functions[] = {
    {"unless_streams_wait", unless_streams_wait, METH_O, NULL},
    {"driver_may_stall", driver_may_stall, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
