/* Atomic access to a signal's cell, and waiting for it without the GIL.
 *
 * Every change that the host makes is followed by an increment of `wakes`. A sleeper reads `wakes`,
 * then the word, then counts itself in `sleepers` and sleeps while `wakes` is unchanged. So either
 * the writer sees the sleeper, or the kernel sees the increment. */
#include "native.h"

#include <sched.h>

/* A GPU's write wakes no futex, so a sleeper polls the value. It polls closely once the write has
 * been promised; otherwise the polling is only there for kernels and graph replays. */
#define SPIN 60e-6
#define SPIN_PROMISED 400e-6
#define SPIN_ALERTED 250e-6
#define NAP_SHORTEST 30e-6
#define NAP_LONGEST 10e-3
#define NAP_LONGEST_PROMISED 1e-3
#define LOOKS_PER_YIELD 64

static void wake(SharedCell *shared) {
    atomic_fetch_add(&shared->wakes, 1);
    if (atomic_load(&shared->sleepers)) futex_wake(&shared->wakes);
}

/* Reads the word before the verdict, so that a value written after a failure is never returned. */
uint64_t cell_value(const Cell *cell) {
    uint64_t value = atomic_load(cell->word);
    uint64_t verdict = atomic_load(&cell->shared->verdict);
    return verdict ? verdict & (POISON - 1) : value;
}

unsigned cell_failure(const Cell *cell) { return atomic_load(&cell->shared->verdict) >> 62; }
uint64_t cell_promised(const Cell *cell) { return atomic_load(&cell->shared->promised); }

uint64_t cell_raise(Cell *cell, _Atomic uint64_t *word, uint64_t value) {
    uint64_t seen = atomic_load(word);
    while (seen < value && !atomic_compare_exchange_weak(word, &seen, value)) {}
    wake(cell->shared);
    return seen;
}

/* Wakes sleepers ahead of a promise, since waking takes about as long as preparing a message. */
void cell_alert(Cell *cell) {
    if (atomic_load(&cell->shared->sleepers)) wake(cell->shared);
}

void cell_promise(Cell *cell, uint64_t value) { cell_raise(cell, &cell->shared->promised, value); }

void cell_fail(Cell *cell, unsigned cause) {
    uint64_t healthy = 0, value = atomic_load(cell->word);
    if (value >= POISON) value = POISON - 1;
    atomic_compare_exchange_strong(&cell->shared->verdict, &healthy, (uint64_t)cause << 62 | value);
    atomic_store(cell->word, POISON);
    wake(cell->shared);
    cell_interrupt(cell);
}

double cell_nap(double waited, int promised) {
    double span = waited / 8, longest = promised ? NAP_LONGEST_PROMISED : NAP_LONGEST;
    return span < NAP_SHORTEST ? NAP_SHORTEST : span > longest ? longest : span;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Returns when `word` has reached `value`, the cell has failed, or `budget` seconds have passed.
 * `waited` carries the back-off on from an earlier call. */
void cell_sleep(Cell *cell, _Atomic uint64_t *word, uint64_t value, double budget, double waited) {
    SharedCell *shared = cell->shared;
    const double start = now();
    const int polled = word != &shared->promised;
    double since = start - waited, spin = SPIN;
    int promised = cell_promised(cell) >= value;
    for (;;) {
        uint32_t wakes = atomic_load(&shared->wakes);
        double time = now(), left = start + budget - time;
        if (atomic_load(word) >= value || cell_failure(cell) || left <= 0) return;
        if (!promised && cell_promised(cell) >= value) promised = 1, since = time;
        if (time - since < (promised ? SPIN_PROMISED : spin)) {
            for (int look = 0; look < LOOKS_PER_YIELD; look++, relax())
                if (atomic_load(word) >= value) return;
            sched_yield(); /* the writer may need this very core */
            continue;
        }
        double span = polled ? cell_nap(time - since, promised) : left;
        atomic_fetch_add(&shared->sleepers, 1);
        futex_sleep(&shared->wakes, wakes, span < left ? span : left);
        atomic_fetch_sub(&shared->sleepers, 1);
        if (!polled && atomic_load(&shared->wakes) != wakes) since = now(), spin = SPIN_ALERTED;
    }
}

int cell_await(Cell *cell, uint64_t value, const Deadline *deadline, Check check, void *object) {
    for (double start = 0;;) {
        unsigned failed = cell_failure(cell); /* read first: the value may rise just before */
        if (cell_value(cell) >= value) return REACHED;
        if (failed) return FAILED;
        if (start && (PyErr_CheckSignals() < 0 || (check && check(object) < 0))) return -1;
        double budget = deadline_left(deadline, SLICE), time = now();
        if (!budget) return LATE;
        if (!start) start = time;
        Py_BEGIN_ALLOW_THREADS
        cell_sleep(cell, cell->word, value, budget, time - start);
        Py_END_ALLOW_THREADS
    }
}

static PyObject *cell_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *owner;
    void *shared, *word = NULL;
    if (!PyArg_ParseTuple(args, "OO&|O&", &owner, as_address, &shared, as_address, &word))
        return NULL;
    Cell *self = (Cell *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = Py_NewRef(owner);
    self->shared = shared;
    self->word = word ? word : &self->shared->value;
    return OBJECT(self);
}

static void cell_dealloc(Cell *self) {
    Py_XDECREF(self->owner);
    free_instance(OBJECT(self));
}

static PyObject *py_value(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(cell_value((Cell *)self));
}

static PyObject *py_failure(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLong(cell_failure((Cell *)self));
}

static PyObject *py_promised(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(cell_promised((Cell *)self));
}

static PyObject *py_ticket(PyObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(atomic_fetch_add(&((Cell *)self)->shared->tickets, 1) + 1);
}

static PyObject *py_raise_to(PyObject *self, PyObject *argument) {
    uint64_t value;
    if (!as_u64(argument, &value)) return NULL;
    return PyLong_FromUnsignedLongLong(cell_raise((Cell *)self, ((Cell *)self)->word, value));
}

static PyObject *py_promise(PyObject *self, PyObject *argument) {
    uint64_t value;
    if (!as_u64(argument, &value)) return NULL;
    cell_promise((Cell *)self, value);
    Py_RETURN_NONE;
}

static PyObject *py_set_writer(PyObject *self, PyObject *args) {
    int index, taken;
    if (!PyArg_ParseTuple(args, "ip", &index, &taken)) return NULL;
    if (index < 0 || index >= MAX_WRITERS)
        return PyErr_Format(PyExc_ValueError, "there is no writer %d", index);
    return PyBool_FromLong(
        atomic_exchange(&((Cell *)self)->shared->writers[index], (uint8_t)taken));
}

static PyObject *py_wait(PyObject *self, PyObject *args) {
    uint64_t value;
    PyObject *timeout;
    Deadline deadline;
    if (!PyArg_ParseTuple(args, "O&O", as_u64, &value, &timeout)) return NULL;
    if (deadline_from(timeout, &deadline) < 0) return NULL;
    int outcome = cell_await((Cell *)self, value, &deadline, NULL, NULL);
    return outcome < 0 ? NULL : PyBool_FromLong(outcome == REACHED);
}

static PyObject *py_sleep_until_promised(PyObject *object, PyObject *args) {
    Cell *self = (Cell *)object;
    uint64_t value;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&d", as_u64, &value, &seconds)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    cell_sleep(self, &self->shared->promised, value, seconds < SLICE ? seconds : SLICE, 0);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_interrupt(PyObject *self, PyObject *unused) {
    cell_interrupt((Cell *)self);
    Py_RETURN_NONE;
}

static PyMethodDef cell_methods[] = {
    {"value", py_value, METH_NOARGS, NULL},
    {"failure", py_failure, METH_NOARGS, NULL},
    {"promised", py_promised, METH_NOARGS, NULL},
    {"ticket", py_ticket, METH_NOARGS, NULL},
    {"raise_to", py_raise_to, METH_O, NULL},
    {"promise", py_promise, METH_O, NULL},
    {"set_writer", py_set_writer, METH_VARARGS, NULL},
    {"wait", py_wait, METH_VARARGS, NULL},
    {"sleep_until_promised", py_sleep_until_promised, METH_VARARGS, NULL},
    {"interrupt", py_interrupt, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot cell_slots[] = {
    {Py_tp_new, cell_new},
    {Py_tp_dealloc, cell_dealloc},
    {Py_tp_methods, cell_methods},
    {0, NULL},
};

PyType_Spec cell_spec = {"xipc._native.ext.Cell", sizeof(Cell), 0, Py_TPFLAGS_DEFAULT, cell_slots};

/* A bare word, for the host backend's streams and a channel's control memory. */

static PyObject *store_word(PyObject *module, PyObject *args) {
    _Atomic uint64_t *word;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "O&K", as_address, &word, &value)) return NULL;
    atomic_store(word, value);
    Py_RETURN_NONE;
}

static PyObject *load_word(PyObject *module, PyObject *address) {
    _Atomic uint64_t *word;
    return as_address(address, &word) ? PyLong_FromUnsignedLongLong(atomic_load(word)) : NULL;
}

static PyObject *await_word(PyObject *module, PyObject *args) {
    _Atomic uint64_t *word;
    unsigned long long value;
    if (!PyArg_ParseTuple(args, "O&K", as_address, &word, &value)) return NULL;
    SharedCell private = {.promised = value};
    Cell cell = {.shared = &private, .word = word};
    Py_BEGIN_ALLOW_THREADS
    cell_sleep(&cell, word, value, 1e18, 0);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

/* Sleeping for any of several words. */

#define MOST_WORDS 512

typedef struct {
    _Atomic uint64_t *word;
    uint64_t value;
} Awaited;

static int any_reached(const Awaited *awaited, Py_ssize_t count) {
    while (count--)
        if (atomic_load(awaited[count].word) >= awaited[count].value) return 1;
    return 0;
}

static void sleep_for_any(Cell *cell, const Awaited *awaited, Py_ssize_t count, int polled,
                          double budget) {
    SharedCell *shared = cell->shared;
    for (const double start = now();;) {
        const uint32_t wakes = atomic_load(&shared->wakes);
        const double waited = now() - start, left = budget - waited;
        if (any_reached(awaited, count) || cell_failure(cell) || left <= 0) return;
        if (waited < (polled ? SPIN_PROMISED : SPIN)) {
            for (Py_ssize_t look = 0; look < LOOKS_PER_YIELD; look += count, relax())
                if (any_reached(awaited, count)) return;
            sched_yield();
            continue;
        }
        const double span = polled ? cell_nap(waited, 1) : left;
        atomic_fetch_add(&shared->sleepers, 1);
        futex_sleep(&shared->wakes, wakes, span < left ? span : left);
        atomic_fetch_sub(&shared->sleepers, 1);
    }
}

/* (blockers, seconds). The blockers' cells must share one futex. Returns within a SLICE. */
static PyObject *py_sleep_for_any(PyObject *module, PyObject *args) {
    Awaited awaited[MOST_WORDS];
    PyObject *list;
    Cell *cell = NULL;
    double seconds;
    int polled = 0, of;
    if (!PyArg_ParseTuple(args, "O!d", &PyList_Type, &list, &seconds)) return NULL;
    const Py_ssize_t count = PyList_Size(list) < MOST_WORDS ? PyList_Size(list) : MOST_WORDS;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "O!Ki", cell_type, &cell, &awaited[i].value,
                              &of))
            return NULL;
        awaited[i].word = cell->word, polled |= of == STREAM_WORD;
    }
    Py_BEGIN_ALLOW_THREADS
    if (cell) sleep_for_any(cell, awaited, count, polled, seconds < SLICE ? seconds : SLICE);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

PyMethodDef word_functions[] = {
    {"sleep_for_any", py_sleep_for_any, METH_VARARGS, NULL},
    {"store_word", store_word, METH_VARARGS, NULL},
    {"load_word", load_word, METH_O, NULL},
    {"await_word", await_word, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
