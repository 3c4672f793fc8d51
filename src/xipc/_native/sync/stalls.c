/* See stalls.h. */
#include "sync/stalls.h"
#include "core/clock.h"
#include "core/list.h"

#include <pthread.h>

#define CALL_TIME 0.25 /* a wait allows this long for a free, even if its time-out is shorter */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Waits *pending;
static int callers;              /* calls under way that a wait would stall */
static int arriving;             /* waits that are about to be pending, and so keep new calls out */
static _Atomic uint64_t marking; /* the thread that is putting a marker on the default stream */
static _Thread_local int own_calls; /* this thread's share: a finaliser can wait inside one */

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void unlist(Waits *waits) {
    if (!waits->link) return;
    LINK_OUT(waits);
    waits->blocking = 0;
}

static int settled(const Cell *cell, uint64_t value) {
    return cell_value(cell) >= value || cell_failure(cell);
}

/* With `mutex` held. */
static int find_pending(int only_blocking) {
    int found = 0;
    for (Waits *waits = pending, *next; waits && !found; waits = next) {
        next = waits->next;
        if (settled(waits->cell, atomic_load(&waits->awaited))) unlist(waits);
        else found = waits->blocking || !only_blocking;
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

void forget_waits(Waits *waits) {
    lock();
    unlist(waits);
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
int announce_wait(Waits *waits, Stream *stream, uint64_t value, const Deadline *deadline) {
    const int blocking = stream_blocks(stream);
    if (blocking < 0) return -1;
    for (lock(); in_the_way(waits->cell, value, blocking); lock()) {
        unlock();
        if (see_callers_out(waits->cell, value, blocking, deadline) < 0) return -1;
    }
    if (value > atomic_load(&waits->awaited)) {
        atomic_store(&waits->awaited, value);
        if (cell_promised(waits->cell) < value) waits->awaited_early = value;
    }
    if (!waits->link && waits->stalls) LINK_IN(&pending, waits);
    waits->blocking |= (char)blocking;
    unlock();
    return 0;
}

static PyObject *unless_streams_wait(PyObject *module, PyObject *call) {
    if (arriving || any_pending()) Py_RETURN_FALSE;
    callers++;
    own_calls++;
    int result = discard(PyObject_CallNoArgs(call));
    callers--;
    own_calls--;
    return result < 0 ? NULL : Py_NewRef(Py_True);
}

static PyObject *driver_may_stall(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(others_are_calling());
}

static void forget_in_child(void) {
    while (pending) unlist(pending);
    callers = own_calls;
    arriving = 0;
    marking = 0;
    unlock();
}

int stall_setup(void) { return pthread_atfork(lock, unlock, forget_in_child); }

PyMethodDef stall_functions[] = {
    {"unless_streams_wait", unless_streams_wait, METH_O, NULL},
    {"driver_may_stall", driver_may_stall, METH_NOARGS, NULL},
    {0},
};
