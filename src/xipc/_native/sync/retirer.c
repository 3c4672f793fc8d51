/* See retirer.h. */
#include "sync/retirer.h"
#include "core/clock.h"
#include "sync/stalls.h"

#include <pthread.h>

#define BATCH_TIME 500e-6
#define WARM_TIME 5e-3
#define POLL_LONGEST 20e-3
#define LINGER_TIME 20e-3

/* Follows one stream for all the items of one batch. */
typedef struct Follower {
    struct Follower *next;
    Calls *calls;
    uint64_t handle;
    Stream *stream; /* borrowed from an item that waits for it */
    Event event;
    int recorded, through, items;
    uint64_t failures;
} Follower;

typedef struct Item {
    struct Item *next;
    PyObject *kept, *claim;
    int wanted_back, lingers, count;
    struct {
        Stream *stream;
        Follower *follower;
    } on[];
} Item;

typedef struct {
    PyObject_HEAD
    Item *_Atomic incoming; /* newest first */
    _Atomic uint32_t asleep, stopped, in_driver;
    unsigned born;
    Py_ssize_t held;       /* items that have not been handed back */
    pthread_mutex_t mutex; /* guards the list of those that are through */
    Item *_Atomic through, **through_end;
    /* The following thread alone uses the rest. */
    Item *waiting, **waiting_end;
    Follower *followers;
    double last_work, due; /* by when it is to drop those that are through */
} Retirer;

static PyTypeObject *type_of_claims;
static void (*end_claim)(PyObject *claim);

void retirer_ends_claims(PyTypeObject *type, void (*end)(PyObject *claim)) {
    type_of_claims = type;
    end_claim = end;
}

static void push(Retirer *self, Item *item) {
    self->held++;
    item->next = atomic_load(&self->incoming);
    while (!atomic_compare_exchange_weak(&self->incoming, &item->next, item)) {}
    if (atomic_load(&self->asleep) && atomic_exchange(&self->asleep, 0)) futex_wake(&self->asleep);
}

static Item *new_item(PyObject *kept, Py_ssize_t streams) {
    Item *item = malloc(sizeof *item + (size_t)streams * sizeof *item->on);
    if (!item) return (Item *)PyErr_NoMemory();
    *item = (Item){.kept = Py_NewRef(kept)};
    return item;
}

static void add_stream(Item *item, Stream *stream) {
    if (!stream->is_inline) item->on[item->count++].stream = (Stream *)Py_NewRef(OBJECT(stream));
}

static int retire(Retirer *self, Stream *stream, PyObject *kept, PyObject *claim, int lingers) {
    Item *item = new_item(kept, 1);
    if (!item) {
        Py_INCREF(kept); /* a leak is safer than freeing what a stream still uses */
        return -1;
    }
    if (stream) add_stream(item, stream);
    item->claim = Py_XNewRef(claim);
    item->lingers = lingers;
    push(self, item);
    return 0;
}

int retire_after(PyObject *retirer, Stream *stream, PyObject *kept) {
    return stream->is_inline ? 0 : retire((Retirer *)retirer, stream, kept, NULL, 0);
}

int retire_at_leisure(PyObject *retirer, Stream *stream, PyObject *kept) {
    return stream->is_inline ? 0 : retire((Retirer *)retirer, stream, kept, NULL, 1);
}

void retire_claim(PyObject *retirer, Stream *stream, PyObject *kept, PyObject *claim) {
    if (retire((Retirer *)retirer, stream, kept, claim, 0) < 0) PyErr_Clear();
}

static Follower *follower_for(Retirer *self, const Follower *older, Stream *stream) {
    const uint64_t handle = stream_handle(stream);
    Follower *follower = self->followers;
    while (follower != older && (follower->calls != stream->calls || follower->handle != handle))
        follower = follower->next;
    if (follower == older) {
        while (!(follower = malloc(sizeof *follower))) nap(POLL_LONGEST);
        *follower = (Follower){self->followers, stream->calls, handle, stream, {0}, 0, 0, 0, 0};
        self->followers = follower;
    }
    follower->items++;
    return follower;
}

static int take_batch(Retirer *self) {
    Item *batch = NULL;
    for (Item *item = atomic_exchange(&self->incoming, NULL), *next; item; item = next) {
        next = item->next;
        item->next = batch;
        batch = item;
    }
    const Follower *older = self->followers;
    *self->waiting_end = batch;
    for (Item *item = batch; item; self->waiting_end = &item->next, item = item->next)
        for (int i = 0; i < item->count; i++)
            item->on[i].follower = follower_for(self, older, item->on[i].stream);
    return batch != NULL;
}

/* Puts a marker on the default stream. While a blocking stream waits for a signal, a marker could
 * deadlock (see stalls.c), so the default stream is only asked whether it is idle. */
static int mark_default(Follower *follower) {
    Calls *calls = follower->calls;
    if (!begin_marking_default()) return driver_idle(calls, follower->handle);
    int answer = driver_queries_cheaply(calls);
    if (answer > 0) answer = driver_idle(calls, follower->handle);
    if (!answer)
        follower->recorded = !(answer = driver_record(calls, follower->handle, &follower->event));
    end_marking_default();
    return answer;
}

static int mark_other(Follower *follower) {
    if (driver_record(follower->calls, follower->handle, &follower->event) < 0) return -1;
    /* A capture that began just now has swallowed the record. A word's write is never captured. */
    const int taken =
        follower->event.word ? 0 : driver_capturing(follower->calls, follower->handle);
    follower->recorded = !taken;
    return taken < 0 ? -1 : 0;
}

/* Whether the stream has finished the work that it had when the batch was taken.
 *
 * Its user may begin a capture at any moment. A query would then ruin that, but a record does no
 * harm, so only the default stream, which cannot be captured, is ever queried. */
static int step(Follower *follower) {
    Calls *calls = follower->calls;
    const uint64_t stream = follower->handle;
    int answer;
    if (!follower->recorded) {
        if (driver_enter_background(calls) < 0) return -1;
        if ((answer = driver_capturing(calls, stream))) return answer < 0 ? -1 : 0;
        answer = is_default(stream) ? mark_default(follower) : mark_other(follower);
        if (!follower->recorded) return answer;
    }
    return driver_reached(calls, &follower->event);
}

/* After a step has failed. Unless the stream is known to run no more, it is followed anew. */
static int has_stopped(Follower *follower) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *answer = PyObject_CallFunction(linked.has_stopped, "OOK", follower->stream, error,
                                             ++follower->failures);
    if (discard(answer) < 0) PyErr_Clear();
    RELEASE(type, error, traceback);
    PyGILState_Release(gil);
    follower->recorded = 0;
    return answer == Py_True;
}

static int advance(Retirer *self) {
    int advanced = 0;
    atomic_store(&self->in_driver, 1);
    for (Follower **link = &self->followers, *follower;
         (follower = *link) && !atomic_load(&self->stopped);) {
        int through = follower->through ? 0 : step(follower);
        if (through < 0) through = has_stopped(follower);
        if (through) {
            driver_spare(follower->calls, &follower->event);
            follower->through = advanced = 1;
        }
        if (follower->items) link = &follower->next;
        else {
            *link = follower->next;
            free(follower);
        }
    }
    atomic_store(&self->in_driver, 0);
    return advanced;
}

/* Moves the items whose streams are through to `through`, and ends their claims. Returns whether
 * any is to be handed back to Python. */
static int pass_on_finished(Retirer *self) {
    Item *finished = NULL, **end = &finished, **link = &self->waiting;
    int wanted_back = 0, linger = 1;
    for (Item *item; (item = *link);) {
        int through = 0;
        while (through < item->count && item->on[through].follower->through) through++;
        if (through < item->count) {
            link = &item->next;
            continue;
        }
        for (int i = 0; i < item->count; i++) item->on[i].follower->items--;
        if (item->claim) end_claim(item->claim);
        *link = item->next;
        item->next = NULL;
        *end = item;
        end = &item->next;
        wanted_back |= item->wanted_back;
        linger &= item->lingers;
    }
    self->waiting_end = link;
    if (finished) {
        pthread_mutex_lock(&self->mutex);
        if (!linger || !atomic_load(&self->through)) self->due = linger ? now() + LINGER_TIME : 0;
        if (atomic_load(&self->through)) *self->through_end = finished;
        else atomic_store(&self->through, finished);
        self->through_end = end;
        pthread_mutex_unlock(&self->mutex);
    }
    return wanted_back;
}

static void await_finished(Retirer *self) {
    for (;;) {
        double quiet = now() - self->last_work;
        if (quiet < WARM_TIME || atomic_load(&self->through)) {
            nap(BATCH_TIME);
        } else {
            double span = !self->waiting             ? 3600
                          : quiet / 4 < POLL_LONGEST ? quiet / 4
                                                     : POLL_LONGEST;
            atomic_store(&self->asleep, 1);
            if (!atomic_load(&self->incoming)) futex_sleep(&self->asleep, 1, span);
            atomic_store(&self->asleep, 0);
        }
        /* No send or import has dropped them. */
        if (atomic_load(&self->through) && now() >= self->due) return;
        int taken = take_batch(self), advanced = advance(self);
        if (taken || advanced) self->last_work = now();
        if ((taken || advanced) && pass_on_finished(self)) return;
    }
}

/* Drops the finished items, and passes to `back` those that Python wants back. Without `back`, it
 * stops at the first of those. */
static void dispose(Retirer *self, PyObject *back) {
    while (atomic_load(&self->through)) {
        pthread_mutex_lock(&self->mutex);
        Item *item = atomic_load(&self->through);
        if (back || !item->wanted_back) atomic_store(&self->through, item->next);
        else item = NULL;
        pthread_mutex_unlock(&self->mutex);
        if (!item) return;
        if (item->wanted_back && discard(PyObject_CallFunctionObjArgs(back, item->kept, NULL)) < 0)
            PyErr_WriteUnraisable(back);
        RELEASE(item->claim, item->kept);
        for (int i = 0; i < item->count; i++) Py_DECREF(OBJECT(item->on[i].stream));
        free(item);
        self->held--;
    }
}

void retirer_dispose(PyObject *self) { dispose((Retirer *)self, NULL); }

static PyObject *retirer_follow(PyObject *self, PyObject *back) {
    Py_BEGIN_ALLOW_THREADS
    await_finished((Retirer *)self);
    Py_END_ALLOW_THREADS
    dispose((Retirer *)self, back);
    Py_RETURN_NONE;
}

static PyObject *retirer_put(PyObject *object, PyObject *retiree) {
    static PyObject *streams_name, *claim_name;
    if (((Retirer *)object)->born != forks) Py_RETURN_NONE;
    if (!streams_name && !(streams_name = PyUnicode_InternFromString("streams"))) return NULL;
    if (!claim_name && !(claim_name = PyUnicode_InternFromString("claim"))) return NULL;
    PyObject *streams = PyObject_GetAttr(retiree, streams_name), *stream;
    PyObject *claim = streams ? PyObject_GetAttr(retiree, claim_name) : NULL;
    Item *item = claim && expect_type(streams, &PyDict_Type)
                     ? new_item(retiree, PyDict_Size(streams))
                     : NULL;
    if (item) {
        for (Py_ssize_t at = 0; PyDict_Next(streams, &at, NULL, &stream);)
            if (PyObject_TypeCheck(stream, stream_type)) add_stream(item, (Stream *)stream);
        if (Py_TYPE(claim) == type_of_claims) item->claim = Py_NewRef(claim);
        item->wanted_back = 1;
        push((Retirer *)object, item);
    }
    RELEASE(streams, claim);
    return item ? Py_NewRef(Py_None) : NULL;
}

/* (stream, kept) */
static PyObject *retirer_keep(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_arguments(count, 2) || !expect_type(args[0], stream_type)) return NULL;
    return retire_after(self, (Stream *)args[0], args[1]) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *retirer_stop(PyObject *object, PyObject *seconds) {
    Retirer *self = (Retirer *)object;
    Deadline deadline;
    if (deadline_from(seconds, &deadline) < 0) return NULL;
    atomic_store(&self->stopped, 1);
    Py_BEGIN_ALLOW_THREADS
    while (atomic_load(&self->in_driver) && deadline_left(&deadline, 1)) nap(BATCH_TIME);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* There is one for each process, and it is never freed. */
static PyObject *retirer_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Retirer *self = (Retirer *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->waiting_end = &self->waiting;
        self->born = forks;
        pthread_mutex_init(&self->mutex, NULL);
    }
    return Py_XNewRef(OBJECT(self));
}

static PyMethodDef retirer_methods[] = {
    {"put", retirer_put, METH_O, NULL},
    {"keep", FAST(retirer_keep), NULL},
    {"follow", retirer_follow, METH_O, NULL},
    {"stop", retirer_stop, METH_O, NULL},
    {0},
};

static PyMemberDef retirer_members[] = {FIELD(Retirer, held, T_PYSSIZET), {0}};

DEFINE_TYPE(retirer, Retirer, .name = IN_EXT("Retirer"), .new = retirer_new,
            .methods = retirer_methods, .members = retirer_members);
