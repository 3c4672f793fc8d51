/* The data plane: what runs once for every item. docs/architecture.md has the overview.
 *
 * Rules for every file here:
 * - A function needs the GIL unless its comment says otherwise. The GIL guards each object's
 *   private fields, so code that neither releases it nor calls Python is one atomic step.
 * - Atomics on shared pages are sequentially consistent, and what they hold is unchecked input.
 * - An int result is -1 with an exception set. Errors are worded in Python.
 * - Only Message takes part in cycle collection. What the other types hold is therefore never
 *   finalised before they are. */
#ifndef XIPC_NATIVE_H
#define XIPC_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

/* module.c */

/* The Python objects that C calls. Their modules hand them over with `ext.link`. */
#define LINKED(each)                                                                               \
    each(deadline) each(inherited) each(malformed) each(stream_broke) each(layout_of)              \
        each(form_of) each(too_much_metadata) each(ordered_dict) each(encode) each(decode_any)     \
            each(decode_entry) each(decode_body) each(astuple) each(region) each(array_leaf)       \
                each(encode_special) each(decode_special) each(take_apart) each(restore)           \
                    each(ties_by_keeper)
#define AS_FIELD(name) PyObject *name;
extern struct Linked {
    LINKED(AS_FIELD)
} linked;

/* Each has a NAME_spec in its own file, and a NAME_type. */
#define TYPES(each)                                                                                \
    each(calls) each(stream) each(cell) each(guard) each(watch) each(timeline) each(retirer)       \
        each(exchange) each(table) each(claim) each(exporter) each(importer) each(bare_lease)      \
            each(turn) each(receiver_row) each(sending) each(reservation) each(receiving)          \
                each(message) each(item_memory) each(usual) each(board) each(entry)
#define DECLARE_TYPE(name)                                                                         \
    extern PyType_Spec name##_spec;                                                                \
    extern PyTypeObject *name##_type;
TYPES(DECLARE_TYPE)

extern PyMethodDef word_functions[], dlpack_functions[], cpu_copy_functions[], layout_functions[],
    tree_functions[], stall_functions[], host_functions[], import_functions[], meta_functions[],
    pack_functions[], queue_functions[];

extern unsigned forks; /* the number of forks in this process's ancestry */

#define OBJECT(pointer) ((PyObject *)(pointer))
#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL
#define FIELD(type, name, kind) {#name, kind, offsetof(type, name), READONLY, NULL}
#define REPLACE(field, value)                                                                      \
    do {                                                                                           \
        PyObject *before_ = OBJECT(field);                                                         \
        (field) = (void *)(value);                                                                 \
        Py_XDECREF(before_);                                                                       \
    } while (0)
#define RELEASE(...)                                                                               \
    release_all((void *[]){__VA_ARGS__}, sizeof((void *[]){__VA_ARGS__}) / sizeof(void *))

void release_all(void **objects, size_t count); /* Py_XDECREF for each */
PyObject *none_unless_interrupted(void);        /* drops an error that the general path will word */
int as_address(PyObject *object, void *out);    /* an "O&" converter */
int as_u64(PyObject *object, void *out);        /* another */
int expect_arguments(Py_ssize_t given, Py_ssize_t count);
int expect_type(PyObject *object, PyTypeObject *type);
void free_instance(PyObject *self);
int discard(PyObject *result);       /* 0, or -1 if the call that gave `result` raised */
int raise_made(PyObject *exception); /* always -1; takes over the reference */
/* These intern `name`. Python's own helpers make a new string each time, which misses the type
 * cache and then stays in it. */
PyObject *attribute(PyObject *object, const char *name);
PyObject *call_method(PyObject *object, const char *name,
                      PyObject *arguments); /* steals `arguments` */
#define ASK(object, method, format, ...)                                                           \
    call_method(OBJECT(object), method, Py_BuildValue("(" format ")", ##__VA_ARGS__))
#define RAISE(...) raise_made(ASK(__VA_ARGS__))
#define CALL(...) discard(ASK(__VA_ARGS__))
#define MALFORMED(...)                                                                             \
    raise_made(PyObject_CallFunction(linked.malformed, "N", PyUnicode_FromFormat(__VA_ARGS__)))

/* sleep.c. Only the functions that take a Python object, or make one, need the GIL. */

#define SLICE 0.05 /* how often a sleeper looks for Ctrl-C and for being closed */

typedef struct {
    double start, timeout;
} Deadline;

double now(void);
uint64_t this_thread(void);             /* never 0, and never the same for two threads */
int start_thread(void *(*run)(void *)); /* 0 or an errno */
void futex_sleep(_Atomic uint32_t *word, uint32_t seen, double seconds);
void futex_wake(_Atomic uint32_t *word);
void nap(double seconds);
int deadline_from(PyObject *timeout, Deadline *deadline); /* None, seconds or a Python Deadline */
double deadline_left(const Deadline *deadline, double at_most);
PyObject *deadline_object(const Deadline *deadline);
int timed_out(const Deadline *deadline, PyObject *awaited); /* always -1; takes over `awaited` */

/* cell.c */

/* Above every legal value, and still positive for CUDA's signed comparison. */
#define POISON (UINT64_C(1) << 62)
#define MAX_WRITERS 448

/* One signal in a shared page. This layout is a released format: see docs/formats.md. */
typedef struct {
    _Atomic uint64_t value;
    _Atomic uint64_t verdict;  /* 0, or cause << 62 | the last good value */
    _Atomic uint64_t promised; /* the highest value submitted to any stream */
    _Atomic uint64_t tickets;  /* how many records an event has begun */
    _Atomic uint32_t wakes;    /* the futex */
    _Atomic uint32_t sleepers;
    uint8_t reserved[24];
    _Atomic uint8_t writers[MAX_WRITERS]; /* 1 while that importer may write */
} SharedCell;

_Static_assert(sizeof(SharedCell) == 512, "the cell layout is fixed");

typedef struct {
    PyObject_HEAD
    PyObject *owner; /* keeps the page mapped */
    SharedCell *shared;
    _Atomic uint64_t *word; /* &shared->value, unless the vendor supplies the word */
    _Atomic int watches;
} Cell;

/* Raises, and returns -1, if a wait is to end because its object was closed. */
typedef int (*Check)(void *object);
enum { REACHED, FAILED, LATE };
/* What a Watch is of: the cell's word, which a stream may write without waking anyone; its promise;
 * or its word, when only the host writes that. */
enum { STREAM_WORD, PROMISE, HOST_WORD };

/* None of these needs the GIL, except `cell_await`. */
uint64_t cell_value(const Cell *cell); /* after a failure, the last good one */
unsigned cell_failure(const Cell *cell);
uint64_t cell_promised(const Cell *cell);
uint64_t cell_raise(Cell *cell, _Atomic uint64_t *word, uint64_t value); /* the word as it was */
void cell_alert(Cell *cell);
void cell_promise(Cell *cell, uint64_t value);
void cell_fail(Cell *cell, unsigned cause);
double cell_nap(double waited, int promised);
void cell_sleep(Cell *cell, _Atomic uint64_t *word, uint64_t value, double budget, double waited);
int cell_await(Cell *cell, uint64_t value, const Deadline *deadline, Check check, void *object);

/* guard.c and watch.c */

int guard_setup(void);
int watch_setup(void);
void cell_interrupt(Cell *cell); /* rings this process's watches of it; needs no GIL */

/* driver.c and stream.c */

#define PER_THREAD 2 /* DLPack's number for the calling thread's own default stream */

typedef struct Calls Calls;

typedef struct {
    PyObject_HEAD
    PyObject *context, *owner, *key;
    Calls *calls;
    uint64_t given;  /* the handle; use `stream_handle` */
    uint64_t thread; /* whose default stream it is, if it is a per-thread one */
    char is_inline;
    enum { UNASKED, INDEPENDENT_STREAM, BLOCKING_STREAM } order; /* use `stream_blocks` */
} Stream;

typedef struct {
    PyObject *object; /* a DriverEvent */
    uint64_t handle;
    _Atomic uint64_t *word; /* if there is one, streams write `ticket` to it, at `word_ptr` */
    uint64_t word_ptr, ticket;
} Event;

#define MOST_COPIES 16 /* in one call of `driver_copy` */

typedef struct {
    uint64_t dst, src, nbytes;
} Copy;

enum { IS_IDLE, IS_BUSY, IS_CAPTURING };
int stream_state(Stream *stream);
int stream_blocks(Stream *stream); /* whether work on the default stream may wait for it */
PyObject *driver_identities(Calls *calls, PyObject *pointers);

/* Call the rest WITHOUT the GIL: a driver may block. They take it if they must call Python. */
uint64_t stream_handle(const Stream *stream);
int same_stream(const Stream *one, const Stream *other);
int driver_has_inline_stream(const Calls *calls);
int driver_capturing(Calls *calls, uint64_t stream);
int driver_streams_in_python(Calls *calls);
int driver_queries_cheaply(Calls *calls);
int driver_independent(Calls *calls, uint64_t stream);
int driver_idle(Calls *calls, uint64_t stream);
int driver_write(Calls *calls, uint64_t stream, uint64_t ptr, uint64_t value, int capturing);
int driver_wait(Calls *calls, uint64_t stream, uint64_t ptr, uint64_t value, int capturing);
int driver_copy(Calls *calls, uint64_t stream, const Copy *copies, size_t count);
/* One copy, which may cast, and whose `nbytes` are those written. 0 if the driver cannot cast. */
int driver_copy_or_cast(Calls *calls, uint64_t stream, const Copy *copy, unsigned casts);
int driver_enter_background(Calls *calls);
/* The retirer's thread alone uses events. It gives each one back, even if the record failed. */
int driver_record(Calls *calls, uint64_t stream, Event *event);
int driver_reached(Calls *calls, const Event *event);
void driver_spare(Calls *calls, Event *event);

/* timeline.c and stalls.c */

typedef struct Timeline {
    PyObject_HEAD
    Cell *cell;
    uint64_t ptr;             /* where streams reach the word */
    uint64_t written;         /* the highest value that this process has asked a stream to write */
    _Atomic uint64_t awaited; /* and to wait for */
    uint64_t awaited_early;   /* the highest such wait that came before its write */
    int writing;              /* threads that are enqueueing a write */
    char relayed;             /* streams cannot wait on the word itself */
    char host_waits;          /* nor on a relay's word, so the host waits */
    char stalls;              /* a wait on it can stall the driver */
    char blocking;            /* a waiting stream blocks the default one */
    struct Timeline *next, **link; /* in the list of those that streams wait on */
} Timeline;

enum { MAYBE_IDLE, BUSY };
/* IS_IDLE if the stream had no work for the write to follow, and so got none; else IS_BUSY. */
int write_unless_idle(Stream *stream, uint64_t ptr, uint64_t value, int state);
int refuse_capture(void); /* always -1 */
int timeline_submit(Timeline *timeline, Stream *stream, uint64_t value, int state);
int timeline_wait_on(Timeline *timeline, Stream *stream, uint64_t value, const Deadline *deadline,
                     Check check, void *object);

int stall_setup(void);
int announce_wait(Timeline *timeline, Stream *stream, uint64_t value, const Deadline *deadline);
void forget_waits(Timeline *timeline);
/* These bracket a marker on the default stream, and need no GIL. `begin` gives 0 while a blocking
 * stream waits for a signal; otherwise no such wait can start until `end`. */
int begin_marking_default(void);
void end_marking_default(void);

/* retire.c */

int retire_after(PyObject *retirer, Stream *stream, PyObject *kept);
void retire_claim(PyObject *retirer, Stream *stream, PyObject *kept, PyObject *claim);
void retirer_dispose(
    PyObject *retirer); /* drops finished items, so its thread need not take the GIL */

/* table.c */

#define SECRET_BYTES 16

PyObject *table_enter(PyObject *table, PyObject *record, PyObject *grant, int once, uint64_t name,
                      double expires);
PyObject *table_claim(PyObject *table, PyObject *secret);
PyObject *claim_grant(PyObject *claim); /* borrowed */
void claim_commit(PyObject *claim);
void claim_share(PyObject *claim);   /* from now on it ends only when its last reference goes */
void claim_release(PyObject *claim); /* needs no GIL */

/* move.c */

void cast_on_the_cpu(uint64_t dst, uint64_t src, uint64_t count, unsigned casts); /* no GIL */

/* layout.c, dlpack.c and tree.c */

enum {
    DTYPE,
    SHAPE,
    STRIDES,
    LOW,
    HIGH,
    NBYTES_OF,
    CONTIGUOUS,
    BACKWARDS
}; /* the fields of a Layout */
#define ALIGNMENT 256 /* of a packed array, as `aligned` in layout.py */
PyObject *sizes_tuple(const int64_t *sizes, Py_ssize_t count);

typedef struct {
    int type, id;
} Place; /* a DLPack device */

/* None if the framework cannot take that layout as it is. */
PyObject *exchange_make(PyObject *exchange, PyObject *owner, uint64_t ptr, Place place,
                        PyObject *layout);
int exchange_stream(PyObject *exchange, Place place, uint64_t *stream);
int exchange_note_written(PyObject *exchange, PyObject *tensors);
Stream *exchange_current(PyObject *exchange, PyObject *context, Place place);
/* The storage of a plain tensor that has memory at `place`; else NULL, maybe with an error. */
PyObject *exchange_read(PyObject *exchange, PyObject *tensor, Place place, uint64_t *ptr,
                        PyObject **layout);
/* (pointers, layouts, storages), or None unless all are plain, have memory, and are at `place`. */
PyObject *exchange_read_all(PyObject *exchange, PyObject *tensors, Place place);
int exchange_in_inference_mode(PyObject *exchange);
PyObject *tree_flatten(PyObject *root);
PyObject *tree_rebuild(PyObject *skeleton, PyObject *leaves);

#endif
