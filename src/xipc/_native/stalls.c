/* Keeping stream waits apart from the driver calls that they stall: frees, and loading a kernel.
 *
 * A stalled call holds the driver's lock, so the thread that was to end the wait may never get to.
 * Each side looks for the other and announces itself in one step, under the GIL, so they never both
 * go ahead. `mutex` is for the retirer's thread, which reads the list without the GIL. */
#include "native.h"

#include <pthread.h>

#define CALL_TIME 0.25 /* however short the time-out, an ordinary free gets to finish */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Timeline *awaited;
static int callers;  /* calls under way that a wait would stall */
static int arriving; /* waits that are about to be pending, and so keep new calls out */
static _Thread_local int own_calls; /* a finaliser can run inside a call */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void unlist(Timeline *timeline) {
    if (!timeline->link) return;
    *timeline->link = timeline->next;
    if (timeline->next) timeline->next->link = timeline->link;
    timeline->link = NULL, timeline->foreign = 0;
}

static int settled(const Cell *cell, uint64_t value) {
    return cell_value(cell) >= value || cell_failure(cell);
}

static int any_pending(int only_foreign) {
    int found = 0;
    lock();
    for (Timeline *timeline = awaited, *next; timeline && !found; timeline = next) {
        next = timeline->next;
        if (settled(timeline->cell, atomic_load(&timeline->awaited))) unlist(timeline);
        else found = timeline->foreign || !only_foreign;
    }
    unlock();
    return found;
}

int foreign_stream_waits(void) { return any_pending(1); }

void forget_waits(Timeline *timeline) {
    lock();
    unlist(timeline);
    unlock();
}

/* At exit the other threads never return, so nothing waits for them. */
static int others_are_calling(void) { return callers > own_calls && Py_IsInitialized(); }

static int see_callers_out(const Cell *cell, uint64_t value, const Deadline *deadline) {
    Deadline patience = *deadline;
    if (deadline_left(deadline, 2 * CALL_TIME) <= CALL_TIME)
        patience = (Deadline){now(), CALL_TIME};
    int result = 0;
    arriving++;
    for (double start = now(); !result && others_are_calling() && !settled(cell, value);) {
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
    if (others_are_calling() && see_callers_out(timeline->cell, value, deadline) < 0) return -1;
    lock();
    if (value > atomic_load(&timeline->awaited)) {
        atomic_store(&timeline->awaited, value);
        if (cell_promised(timeline->cell) < value) timeline->awaited_early = value;
    }
    if (!timeline->link && timeline->stalls) {
        if ((timeline->next = awaited)) awaited->link = &timeline->next;
        awaited = timeline, timeline->link = &awaited;
    }
    timeline->foreign |= stream->foreign;
    unlock();
    return 0;
}

static PyObject *unless_streams_wait(PyObject *module, PyObject *call) {
    if (arriving || any_pending(0)) Py_RETURN_FALSE;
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
    callers = own_calls, arriving = 0;
    unlock();
}

int stall_setup(void) { return pthread_atfork(lock, unlock, forget_in_child); }

PyMethodDef stall_functions[] = {
    {"unless_streams_wait", unless_streams_wait, METH_O, NULL},
    {"driver_may_stall", driver_may_stall, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
