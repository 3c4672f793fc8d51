/* See timeline.h. */
#include "sync/timeline.h"
#include "sync/ranges.h"

/* Py_BEGIN_ALLOW_THREADS and its end, unless the calls between them are all Python's. */
#define BEGIN_STREAM_CALLS(stream)                                                                 \
    do {                                                                                           \
        PyThreadState *gil = driver_streams_in_python((stream)->calls) ? NULL : PyEval_SaveThread();
#define END_STREAM_CALLS                                                                           \
    if (gil) PyEval_RestoreThread(gil);                                                            \
    }                                                                                              \
    while (0);

static int writes_pending(const Timeline *self) {
    uint64_t value = cell_value(self->cell);
    return self->writing || value < self->written || value < cell_promised(self->cell);
}

/* Ctrl-C inside a backend's Python method leaves it unknown whether the write was enqueued. A
 * second one does no harm, so the step is finished, and the interrupt is raised again after it. */
static int write_despite_ctrl_c(Stream *stream, uint64_t ptr, uint64_t value) {
    int result = -1, interrupted = 0;
    while (result < 0 && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
        PyErr_Clear();
        interrupted = 1;
        BEGIN_STREAM_CALLS(stream)
        result = driver_write(stream->calls, stream_handle(stream), ptr, value, 0);
        END_STREAM_CALLS
    }
    if (interrupted)
        PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), PyExc_KeyboardInterrupt);
    return result;
}

enum { IGNORE, RECORD, REFUSE }; /* what to do about a capture */

/* Enqueues the write, unless `idle` allows a skip and the stream is idle. Gives IS_IDLE if it
 * skipped, IS_CAPTURING if it found a capture that `on_capture` does not ignore, and else
 * IS_BUSY. */
static int write_or_skip(Stream *stream, uint64_t ptr, uint64_t value, int idle, int on_capture) {
    const uint64_t handle = stream_handle(stream);
    int capturing = 0, result = 0;
    BEGIN_STREAM_CALLS(stream)
    if (idle) idle = driver_queries_cheaply(stream->calls);
    if (idle > 0 || (!idle && on_capture)) capturing = driver_capturing(stream->calls, handle);
    if (idle > 0) idle = capturing ? 0 : driver_idle(stream->calls, handle);
    if (!idle && capturing >= 0 && !(capturing && on_capture == REFUSE))
        result = driver_write(stream->calls, handle, ptr, value, capturing);
    END_STREAM_CALLS
    if (result < 0 && !capturing) result = write_despite_ctrl_c(stream, ptr, value);
    if (result < 0 || idle < 0 || capturing < 0) return -1;
    return capturing && on_capture ? IS_CAPTURING : idle ? IS_IDLE : IS_BUSY;
}

enum { SUBMITTED, CAPTURED };

static int submit(Timeline *self, Stream *stream, uint64_t value, int state, int on_capture) {
    if (stream->is_inline) {
        cell_raise(self->cell, self->cell->word, value);
        return SUBMITTED;
    }
    const int may_be_idle = state == MAYBE_IDLE && !writes_pending(self);
    self->writing++;
    state = write_or_skip(stream, self->ptr, value, may_be_idle, on_capture);
    self->writing--;
    if (state < 0) return -1;
    if (state == IS_CAPTURING) return CAPTURED; /* the write happens when the graph is launched */
    if (state == IS_IDLE) cell_raise(self->cell, self->cell->word, value);
    else if (value > self->written) self->written = value;
    return SUBMITTED;
}

static int refuse_capture(void) {
    return fail(
        PyExc_ValueError,
        "channels and queues cannot be used on a stream that is being captured into a graph");
}

int stream_copy(Stream *stream, const Copy *copies, size_t count) {
    int result = 0, capturing = 0;
    Py_BEGIN_ALLOW_THREADS
    if (!stream->is_inline) capturing = driver_capturing(stream->calls, stream_handle(stream));
    if (!capturing) result = driver_copy(stream->calls, stream_handle(stream), copies, count);
    Py_END_ALLOW_THREADS
    return capturing > 0 ? refuse_capture() : capturing | result;
}

int write_unless_capturing(Stream *stream, uint64_t ptr, uint64_t value, int state) {
    return write_or_skip(stream, ptr, value, state == MAYBE_IDLE, REFUSE);
}

int write_unless_idle(Stream *stream, uint64_t ptr, uint64_t value, int state) {
    state = write_unless_capturing(stream, ptr, value, state);
    return state == IS_CAPTURING ? refuse_capture() : state;
}

/* The caller must then promise the value. It passes BUSY if it has just given the stream work,
 * which spares a query, and else MAYBE_IDLE. */
int timeline_submit(Timeline *self, Stream *stream, uint64_t value, int state) {
    return submit(self, stream, value, state, IGNORE);
}

static int wait_on(Timeline *self, Stream *stream, uint64_t value, const Deadline *deadline,
                   Check check, void *object) {
    if (stream->is_inline || cell_failure(self->cell))
        return cell_await(self->cell, value, deadline, check, object);
    const uint64_t handle = stream_handle(stream);
    uint64_t ptr = self->ptr;
    int capturing, result;
    BEGIN_STREAM_CALLS(stream)
    capturing = driver_capturing(stream->calls, handle);
    END_STREAM_CALLS
    if (capturing < 0) return -1;
    if (!capturing && cell_value(self->cell) >= value) return REACHED;
    if (self->host_waits)
        return capturing ? RAISE(self, "not_capturable", "")
                         : cell_await(self->cell, value, deadline, check, object);
    if (self->relayed) {
        PyObject *mirror = ASK(self, "relay", "K", value);
        int ok = mirror && as_u64(mirror, &ptr);
        Py_XDECREF(mirror);
        if (!ok) return -1;
    }
    if (!capturing && announce_wait(&self->waits, stream, value, deadline) < 0) return -1;
    BEGIN_STREAM_CALLS(stream)
    result = driver_wait(stream->calls, handle, ptr, value, capturing);
    END_STREAM_CALLS
    return result;
}

static int call_check(void *check) {
    return check == Py_None ? 0 : discard(PyObject_CallNoArgs(check));
}

static PyObject *conclude(Timeline *self, int outcome, uint64_t value, const Deadline *deadline) {
    PyObject *limit = outcome > REACHED ? deadline_object(deadline) : NULL;
    if (limit) RAISE(self, "missed", "KN", value, limit);
    return outcome == REACHED ? Py_NewRef(Py_None) : NULL;
}

/* (value, timeout, check_open) */
static PyObject *py_wait(Timeline *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t value;
    Deadline deadline;
    if (!expect_arguments(count, 3) || !as_u64(args[0], &value) ||
        deadline_from(args[1], &deadline))
        return NULL;
    PyObject *range = cell_value(self->cell) < value ? range_open("xipc.wait") : NULL;
    const int outcome = cell_await(self->cell, value, &deadline, call_check, args[2]);
    range_close(range);
    return conclude(self, outcome, value, &deadline);
}

/* (stream, value, timeout, check_open) */
static PyObject *py_wait_on(Timeline *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t value;
    Deadline deadline;
    if (!expect_arguments(count, 4) || !expect_type(args[0], stream_type) ||
        !as_u64(args[1], &value) || deadline_from(args[2], &deadline))
        return NULL;
    int outcome = wait_on(self, (Stream *)args[0], value, &deadline, call_check, args[3]);
    return conclude(self, outcome, value, &deadline);
}

/* (stream, value) */
static PyObject *py_write_on(Timeline *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t value;
    if (!expect_arguments(count, 2) || !expect_type(args[0], stream_type) ||
        !as_u64(args[1], &value))
        return NULL;
    int outcome = submit(self, (Stream *)args[0], value, MAYBE_IDLE, RECORD);
    if (outcome == SUBMITTED) cell_promise(self->cell, value);
    return outcome < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_forget_waits(PyObject *self, PyObject *unused) {
    forget_waits(&((Timeline *)self)->waits);
    Py_RETURN_NONE;
}

static PyObject *py_awaited(PyObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(atomic_load(&((Timeline *)self)->waits.awaited));
}

static int timeline_init(Timeline *self, PyObject *args, PyObject *kwargs) {
    PyObject *cell;
    int relayed, stalls, host_waits;
    if (!PyArg_ParseTuple(args, "O!O&ppp", cell_type, &cell, as_u64, &self->ptr, &relayed, &stalls,
                          &host_waits))
        return -1;
    self->cell = self->waits.cell = cell_in(cell);
    REPLACE(self->cell_object, Py_NewRef(cell));
    self->relayed = (char)relayed;
    self->waits.stalls = (char)stalls;
    self->host_waits = (char)host_waits;
    return 0;
}

static void timeline_dealloc(Timeline *self) {
    forget_waits(&self->waits);
    Py_XDECREF(self->cell_object);
    free_instance(OBJECT(self));
}

static PyMethodDef timeline_methods[] = {
    {"wait", FAST(py_wait), NULL},
    {"wait_on", FAST(py_wait_on), NULL},
    {"write_on", FAST(py_write_on), NULL},
    {"forget_waits", py_forget_waits, METH_NOARGS, NULL},
    {0},
};

static PyMemberDef timeline_members[] = {
    {"cell", T_OBJECT_EX, offsetof(Timeline, cell_object), READONLY, NULL},
    FIELD(Timeline, ptr, T_ULONGLONG),
    FIELD(Timeline, written, T_ULONGLONG),
    {"awaited_early", T_ULONGLONG, offsetof(Timeline, waits.awaited_early), READONLY, NULL},
    {0},
};

static PyGetSetDef timeline_properties[] = {{"awaited", py_awaited, NULL, NULL, NULL}, {0}};

DEFINE_TYPE(timeline, Timeline, .name = IN_EXT("Timeline"), .init = timeline_init,
            .dealloc = timeline_dealloc, .methods = timeline_methods, .members = timeline_members,
            .properties = timeline_properties);
