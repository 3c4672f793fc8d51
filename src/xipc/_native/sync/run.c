/* Run: one run of a user's function, which can tell where that function ended.
 *
 * A function that raises leaves its frame, with its names, to the traceback. Whoever stores the
 * exception may drop an item with it much later, when nothing on the stack says why. Holding the
 * frame would keep the user's names alive, and a frame takes no weak reference. So a frame gets a
 * tag, in the place of its trace function, and the run points to the frame while the tag lives. */
#include "binding.h"

#define NOT_LEFT -1
#define GENERATOR 0x220 /* CO_GENERATOR and CO_ASYNC_GENERATOR */
#define COROUTINE 0x80
#define BYTES_PER_INSTRUCTION 2

typedef struct Run Run;
struct Run {
    PyObject_HEAD
    PyObject *frame; /* borrowed */
    PyObject *code;
    Run *caller; /* none above a task or a pool's job */
    PyObject *on_return;
    Py_ssize_t left_at; /* once the frame has gone */
    long flags;         /* its code's */
};

typedef struct {
    PyObject_HEAD
    Run *run;
    PyObject *tracer; /* a debugger's, which the tag stands in for */
} Tag;

/* The start of a frame object. Its state lies on the thread's stack or in a generator, and moves
 * into the object if that outlives the run. */
typedef struct {
    PyObject_HEAD
    void *back;
    uintptr_t state;
} FrameHead;

extern PyTypeObject *run_type, *tag_type;
static uint64_t frame_size, code_size; /* without their names and instructions */
static struct {
    PyObject *f_back, *f_trace, *f_globals, *co_flags, *name, *package;
} names;

/* The offset of the last instruction, if the frame has outlived its run. Python's own calls cannot
 * read a frame that is being freed. This only compares words of the frame, and follows none. */
static Py_ssize_t left_at(const Run *self) {
    if (!self->frame) return self->left_at;
    const uintptr_t start = (uintptr_t)self->frame, state = ((FrameHead *)self->frame)->state;
    if (state - start >= frame_size) return NOT_LEFT;
    for (const uintptr_t *word = (uintptr_t *)state; (uintptr_t)(word + 1) <= start + frame_size;
         word++) {
        const uintptr_t offset = *word - ((uintptr_t)self->code + code_size);
        if (offset < (uintptr_t)Py_SIZE(self->code) * BYTES_PER_INSTRUCTION) return offset;
    }
    return NOT_LEFT;
}

static int attach(Run *run, PyObject *tracer) {
    Tag *made = (Tag *)PyType_GenericAlloc(tag_type, 0);
    if (!made) return -1;
    made->run = (Run *)Py_NewRef(OBJECT(run));
    made->tracer = tracer == Py_None ? NULL : Py_NewRef(tracer);
    const int result = PyObject_SetAttr(run->frame, names.f_trace, OBJECT(made));
    if (result < 0) run->frame = NULL;
    Py_DECREF(OBJECT(made));
    return result;
}

/* A tracer, such as coverage.py, takes the tag's place whenever a coroutine is resumed. */
static int attach_again(Run *run) {
    if (!run->frame || !Py_REFCNT(run->frame) || run->frame != OBJECT(PyEval_GetFrame())) return 0;
    PyObject *tracer = PyObject_GetAttr(run->frame, names.f_trace);
    const int attached = tracer && Py_TYPE(tracer) != tag_type && attach(run, tracer) == 0;
    Py_XDECREF(tracer);
    PyErr_Clear();
    return attached;
}

static void end_run(Run *run) {
    PyObject *on_return = run->on_return;
    run->left_at = left_at(run);
    run->frame = run->on_return = NULL;
    if (on_return && run->left_at == NOT_LEFT && Py_IsInitialized() &&
        discard(PyObject_CallNoArgs(on_return)) < 0)
        report_in_finaliser();
    Py_XDECREF(on_return);
}

static void tag_dealloc(Tag *self) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (!attach_again(self->run)) end_run(self->run);
    PyErr_Restore(type, error, traceback);
    RELEASE(self->run, self->tracer);
    free_instance(OBJECT(self));
}

/* Python takes a trace function's result for its successor, unless that is None. It holds no
 * reference for the call, in which a debugger may remove the tag. */
static PyObject *tag_call(Tag *self, PyObject *args, PyObject *kwargs) {
    if (!self->tracer) Py_RETURN_NONE;
    PyObject *tracer = Py_NewRef(self->tracer);
    Py_INCREF(OBJECT(self));
    PyObject *next = PyObject_Call(tracer, args, kwargs);
    if (next && next != Py_None && Py_TYPE(next) != tag_type)
        REPLACE(self->tracer, Py_NewRef(next));
    RELEASE(tracer, self);
    return discard(next) < 0 ? NULL : Py_NewRef(Py_None);
}

static int tag_traces(Tag *self) { return self->tracer != NULL; }

static Run *new_run(PyObject *frame, PyObject *tracer) {
    Run *run = (Run *)PyType_GenericAlloc(run_type, 0);
    if (!run) return NULL;
    run->code = OBJECT(PyFrame_GetCode((PyFrameObject *)frame));
    run->frame = frame;
    run->left_at = NOT_LEFT;
    PyObject *flags = PyObject_GetAttr(run->code, names.co_flags);
    run->flags = flags ? PyLong_AsLong(flags) : 0;
    if (discard(flags) < 0 || attach(run, tracer) < 0) Py_CLEAR(run);
    return run;
}

/* Whether that one of the frame's globals is in the set. */
static int belongs_to(PyObject *frame, PyObject *name, PyObject *set) {
    PyObject *globals = PyObject_GetAttr(frame, names.f_globals);
    PyObject *module = globals ? PyDict_GetItem(globals, name) : NULL;
    const int result = module ? PySet_Contains(set, module) : globals ? 0 : -1;
    Py_XDECREF(globals);
    return result;
}

/* The frame's run, or None. `known` says whether its callers are those that it has noted. */
static PyObject *run_of(PyObject *frame, int *known) {
    *known = 1;
    if (frame == Py_None) Py_RETURN_NONE;
    PyObject *tracer = PyObject_GetAttr(frame, names.f_trace), *run = NULL;
    if (tracer && Py_TYPE(tracer) == tag_type) {
        run = Py_NewRef(OBJECT(((Tag *)tracer)->run));
        *known = !(((Run *)run)->flags & (GENERATOR | COROUTINE));
    } else if (tracer) {
        const int is_runner = belongs_to(frame, names.name, linked.runners);
        run = is_runner < 0 ? NULL
              : is_runner   ? Py_NewRef(Py_None)
                            : OBJECT(new_run(frame, tracer));
        *known = is_runner;
    }
    Py_XDECREF(tracer);
    return run;
}

static int learn_layout(PyObject *frame) {
    if (code_size) return 1;
    PyObject *code = OBJECT(PyFrame_GetCode((PyFrameObject *)frame));
    const int ok = (names.f_back = PyUnicode_InternFromString("f_back")) &&
                   (names.f_trace = PyUnicode_InternFromString("f_trace")) &&
                   (names.f_globals = PyUnicode_InternFromString("f_globals")) &&
                   (names.co_flags = PyUnicode_InternFromString("co_flags")) &&
                   (names.name = PyUnicode_InternFromString("__name__")) &&
                   (names.package = PyUnicode_InternFromString("__package__")) &&
                   u64_attribute(OBJECT(Py_TYPE(frame)), "__basicsize__", &frame_size) &&
                   u64_attribute(OBJECT(Py_TYPE(code)), "__basicsize__", &code_size);
    Py_DECREF(code);
    return ok;
}

/* The run of the first function from `sys._getframe(depth)` on that is not xipc's. None if that is
 * not the user's either. */
static PyObject *py_run_at(PyObject *module, PyObject *given) {
    PyObject *frame = OBJECT(PyEval_GetFrame());
    long depth = PyLong_AsLong(given);
    if (!frame) Py_RETURN_NONE;
    if (PyErr_Occurred() || !learn_layout(frame)) return NULL;
    for (Py_INCREF(frame); frame && frame != Py_None; depth--) {
        const int ours = depth > 0 ? 1 : belongs_to(frame, names.package, linked.own_packages);
        if (!ours) break;
        REPLACE(frame, ours < 0 ? NULL : PyObject_GetAttr(frame, names.f_back));
    }
    int known;
    PyObject *first = frame ? run_of(frame, &known) : NULL;
    for (Run *run = (Run *)first; first && !known;) {
        REPLACE(frame, PyObject_GetAttr(frame, names.f_back));
        PyObject *caller = frame ? run_of(frame, &known) : NULL;
        REPLACE(run->caller, caller == Py_None ? NULL : Py_XNewRef(caller));
        run = run->caller;
        if (!caller) Py_CLEAR(first);
        Py_XDECREF(caller);
    }
    Py_XDECREF(frame);
    return first;
}

/* [(code, offset)] for it and its callers, if their frames have outlived them. */
static PyObject *py_endings(PyObject *self, PyObject *unused) {
    PyObject *endings = PyList_New(0);
    for (Run *run = (Run *)Py_NewRef(self); run;) {
        const Py_ssize_t at = left_at(run);
        if (endings && at != NOT_LEFT) {
            PyObject *ending = Py_BuildValue("On", run->code, at);
            if (!ending || PyList_Append(endings, ending) < 0) Py_CLEAR(endings);
            Py_XDECREF(ending);
        }
        REPLACE(run, Py_XNewRef(OBJECT(run->caller)));
    }
    return endings;
}

static PyObject *py_outermost(PyObject *self, void *unused) {
    Run *run = (Run *)self;
    while (run->caller) run = run->caller;
    return Py_NewRef(OBJECT(run));
}

static PyObject *py_in_generator(PyObject *self, void *unused) {
    Run *run = (Run *)self;
    while (run && !(run->flags & GENERATOR)) run = run->caller;
    return PyBool_FromLong(run != NULL);
}

static PyObject *py_running(PyObject *self, void *unused) {
    return PyBool_FromLong(((Run *)self)->frame && left_at((Run *)self) == NOT_LEFT);
}

static void run_dealloc(Run *self) {
    while (self->caller && Py_REFCNT(OBJECT(self->caller)) == 1) { /* so as not to recurse */
        Run *caller = self->caller;
        self->caller = caller->caller;
        caller->caller = NULL;
        Py_DECREF(OBJECT(caller));
    }
    RELEASE(self->code, self->caller, self->on_return);
    free_instance(OBJECT(self));
}

PyMethodDef run_functions[] = {{"run_at", py_run_at, METH_O, NULL}, {0}};
static PyMethodDef run_methods[] = {{"endings", py_endings, METH_NOARGS, NULL}, {0}};
static PyGetSetDef run_properties[] = {{"outermost", py_outermost, NULL, NULL, NULL},
                                       {"in_generator", py_in_generator, NULL, NULL, NULL},
                                       {"running", py_running, NULL, NULL, NULL},
                                       {0}};
static PyMemberDef run_members[] = {{"on_return", T_OBJECT, offsetof(Run, on_return), 0, NULL},
                                    {0}};

DEFINE_TYPE(run, Run, .name = IN_EXT("Run"), .dealloc = run_dealloc, .methods = run_methods,
            .members = run_members, .properties = run_properties);
DEFINE_TYPE(tag, Tag, .name = IN_EXT("Tag"), .dealloc = tag_dealloc, .call = tag_call,
            .truth = tag_traces);
