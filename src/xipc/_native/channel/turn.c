/* See turn.h. */
#include "channel/turn.h"
#include "core/clock.h"

typedef struct Waiter {
    struct Waiter *next;
    uint64_t thread;
    _Atomic uint32_t granted;
} Waiter;

int take_turn(Ring *ring, const Deadline *deadline, Check check) {
    Waiter me = {NULL, this_thread(), 0}, **link;
    for (const Waiter *behind = NULL; ring->turn;) {
        const double span = deadline_left(deadline, SLICE);
        if (ring->turn == me.thread) return RAISE(ring, "reentered", "");
        if (!span)
            return timed_out(
                deadline,
                PyUnicode_FromString("another thread to finish with this end of the channel"));
        for (link = &ring->waiters; *link && *link != behind;) link = &(*link)->next;
        me.next = *link;
        *link = &me;
        Py_BEGIN_ALLOW_THREADS
        futex_sleep(&me.granted, 0, span);
        Py_END_ALLOW_THREADS
        if (atomic_load(&me.granted)) {
            if (check(ring) >= 0) return 0;
            end_turn(ring);
            return -1;
        }
        /* Leave the queue before signal handlers run, since they may use this end too. */
        for (link = &ring->waiters; *link != &me;) link = &(*link)->next;
        behind = *link = me.next;
        if (PyErr_CheckSignals() < 0 || check(ring) < 0) return -1;
    }
    ring->turn = me.thread;
    return 0;
}

void end_turn(Ring *ring) {
    Waiter *next = ring->born == forks ? ring->waiters : NULL;
    ring->turn = next ? next->thread : 0;
    if (next) {
        ring->waiters = next->next;
        atomic_store(&next->granted, 1);
        futex_wake(&next->granted); /* safe: the waiter needs the GIL to leave its frame */
    } else if (ring->turn_wanted) {
        ring->turn_wanted = 0;
        ring_note_change(ring);
    }
}

PyObject *turn_blockers(Ring *ring) {
    ring->turn_wanted = 1;
    return ring_await_change(ring);
}

/* The turn as a context manager. Its methods are in C, so Ctrl-C cannot make `with` lose it. */
typedef struct {
    PyObject_HEAD
    Ring *ring; /* NULL once it has ended */
} Turn;

extern PyTypeObject *turn_type;

PyObject *turn_object(Ring *ring) {
    Turn *self = (Turn *)PyType_GenericAlloc(turn_type, 0);
    if (self) self->ring = (Ring *)Py_XNewRef(OBJECT(ring));
    else if (ring) end_turn(ring);
    return OBJECT(self);
}

static PyObject *turn_end(Turn *self, PyObject *const *args, Py_ssize_t count) {
    if (self->ring) end_turn(self->ring);
    REPLACE(self->ring, NULL);
    Py_RETURN_NONE;
}

static PyObject *turn_enter(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(((Turn *)self)->ring != NULL);
}

static PyObject *turn_carry_on(PyObject *self, PyObject *unused) {
    Ring *ring = ((Turn *)self)->ring;
    if (ring) ring->turn = this_thread();
    return PyBool_FromLong(ring != NULL);
}

static PyObject *turn_is_mine(PyObject *self, PyObject *unused) {
    Ring *ring = ((Turn *)self)->ring;
    return PyBool_FromLong(ring && ring->turn == this_thread());
}

static PyObject *turn_has_ended(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(!((Turn *)self)->ring);
}

static void turn_dealloc(Turn *self) {
    Py_DECREF(turn_end(self, NULL, 0));
    free_instance(OBJECT(self));
}

static PyMethodDef turn_methods[] = {
    {"__enter__", turn_enter, METH_NOARGS, NULL},
    {"__exit__", FAST(turn_end), NULL},
    {"end", FAST(turn_end), NULL},
    {"carry_on", turn_carry_on, METH_NOARGS, NULL},
    {"has_ended", turn_has_ended, METH_NOARGS, NULL},
    {"is_mine", turn_is_mine, METH_NOARGS, NULL},
    {0},
};

DEFINE_TYPE(turn, Turn, .name = IN_EXT("Turn"), .dealloc = turn_dealloc, .methods = turn_methods);
