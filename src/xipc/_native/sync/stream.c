/* See stream.h. */
#include "sync/stream.h"
#include "core/clock.h"

/* No other thread can name a thread's own default stream. Others get the device's default stream in
 * its place, since work there follows the work on every thread's own. */
uint64_t stream_handle(const Stream *stream) {
    return stream->thread && stream->thread != this_thread() ? 0 : stream->given;
}

int same_stream(const Stream *one, const Stream *other) {
    return one && one->calls == other->calls && one->given == other->given &&
           one->thread == other->thread;
}

int stream_is_named(const Stream *stream, uint64_t handle) {
    return driver_resolve(stream->calls, &handle) < 0 ? -1 : handle == stream->given;
}

static PyObject *stream_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static PyObject *calls_name;
    PyObject *context, *owner = Py_None;
    uint64_t handle = 0;
    int own = 0;
    if (!calls_name && !(calls_name = PyUnicode_InternFromString("calls"))) return NULL;
    if (!PyArg_ParseTuple(args, "O|O&Op", &context, as_u64, &handle, &owner, &own)) return NULL;
    Stream *self = (Stream *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->context = Py_NewRef(context);
    self->owner = Py_NewRef(owner);
    self->calls = (Calls *)PyObject_GetAttr(context, calls_name);
    if (self->calls && expect_type(OBJECT(self->calls), calls_type) &&
        !driver_resolve(self->calls, &handle)) {
        self->given = handle;
        self->thread = handle == PER_THREAD ? this_thread() : 0;
        self->order = is_default(handle) || own ? INDEPENDENT_STREAM : UNASKED;
        self->is_inline = !handle && driver_has_inline_stream(self->calls);
        if ((self->key = Py_BuildValue("OKK", context, handle, self->thread))) return OBJECT(self);
    }
    Py_DECREF(OBJECT(self));
    return NULL;
}

static void stream_dealloc(Stream *self) {
    RELEASE(self->key, self->calls);
    Py_DECREF(self->owner);
    Py_DECREF(self->context);
    free_instance(OBJECT(self));
}

static PyObject *stream_get_handle(PyObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(stream_handle((Stream *)self));
}

int stream_state(Stream *self) {
    int capturing = 0, idle = 1;
    if (!self->is_inline) {
        Py_BEGIN_ALLOW_THREADS
        capturing = driver_capturing(self->calls, stream_handle(self));
        if (!capturing) idle = driver_idle(self->calls, stream_handle(self));
        Py_END_ALLOW_THREADS
    }
    return capturing < 0 || idle < 0 ? -1 : capturing ? IS_CAPTURING : idle ? IS_IDLE : IS_BUSY;
}

int stream_blocks(Stream *self) {
    if (self->order == UNASKED) {
        int independent;
        Py_BEGIN_ALLOW_THREADS
        independent = driver_independent(self->calls, self->given);
        Py_END_ALLOW_THREADS
        if (independent < 0) return -1;
        self->order = independent ? INDEPENDENT_STREAM : BLOCKING_STREAM;
    }
    return self->order == BLOCKING_STREAM;
}

static PyObject *py_state(PyObject *self, PyObject *unused) {
    const int state = stream_state((Stream *)self);
    return state < 0 ? NULL : PyLong_FromLong(state);
}

static PyObject *py_is_capturing(PyObject *object, PyObject *unused) {
    Stream *self = (Stream *)object;
    int capturing = 0;
    if (!self->is_inline) {
        Py_BEGIN_ALLOW_THREADS
        capturing = driver_capturing(self->calls, stream_handle(self));
        Py_END_ALLOW_THREADS
    }
    return capturing < 0 ? NULL : PyBool_FromLong(capturing);
}

static PyObject *py_is_named(PyObject *self, PyObject *given) {
    uint64_t handle;
    const int named = as_u64(given, &handle) ? stream_is_named((Stream *)self, handle) : -1;
    return named < 0 ? NULL : PyBool_FromLong(named);
}

static PyMethodDef stream_methods[] = {{"state", py_state, METH_NOARGS, NULL},
                                       {"is_capturing", py_is_capturing, METH_NOARGS, NULL},
                                       {"is_named", py_is_named, METH_O, NULL},
                                       {0}};
static PyGetSetDef stream_properties[] = {{"handle", stream_get_handle, NULL, NULL, NULL}, {0}};

static PyMemberDef stream_members[] = {
    FIELD(Stream, context, T_OBJECT_EX),
    FIELD(Stream, owner, T_OBJECT_EX),
    FIELD(Stream, key, T_OBJECT_EX),
    FIELD(Stream, thread, T_ULONGLONG),
    {"inline", T_BOOL, offsetof(Stream, is_inline), READONLY, NULL},
    {0},
};

DEFINE_TYPE(stream, Stream, .name = IN_EXT("StreamRef"), .new = stream_new,
            .dealloc = stream_dealloc, .methods = stream_methods, .members = stream_members,
            .properties = stream_properties, .flags = Py_TPFLAGS_BASETYPE);
