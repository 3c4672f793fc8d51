/* See waiting.h. */
#include "sync/waiting.h"
#include "core/clock.h"
#include "sync/ranges.h"

#define MOST_WORDS 512

PyObject *add_blocker(PyObject *list, PyObject *owner, SharedCell *shared, _Atomic uint64_t *word,
                      uint64_t value, int of) {
    if (list == Py_None) list = PyList_New(0);
    PyObject *cell = list ? cell_object(owner, shared, word) : NULL;
    PyObject *blocker = cell ? Py_BuildValue("NKi", cell, value, of) : NULL;
    if (!blocker || PyList_Append(list, blocker) < 0) Py_CLEAR(list);
    Py_XDECREF(blocker);
    return list;
}

typedef struct {
    Cell *cell;
    size_t count;
    int of; /* the most demanding of theirs */
    AwaitedWord words[MOST_WORDS];
} Blockers;

static int read_blockers(PyObject *list, Blockers *read) {
    const Py_ssize_t count = PyList_Size(list);
    read->cell = NULL;
    read->of = RIVALS_WORD;
    for (read->count = 0; (Py_ssize_t)read->count < count && read->count < MOST_WORDS;) {
        AwaitedWord *word = &read->words[read->count];
        PyObject *object;
        int of;
        if (!PyArg_ParseTuple(PyList_GetItem(list, (Py_ssize_t)read->count++), "O!Ki", cell_type,
                              &object, &word->value, &of))
            return -1;
        read->cell = cell_in(object);
        word->word = of == PROMISE ? &read->cell->shared->promised : read->cell->word;
        if (of < read->of) read->of = of;
    }
    return count < 0 ? -1 : 0;
}

static int sleep_on(PyObject *list, double seconds, double waited) {
    Blockers read;
    if (read_blockers(list, &read) < 0) return -1;
    Py_BEGIN_ALLOW_THREADS
    if (read.cell) cell_sleep_for_any(read.cell, read.words, read.count, read.of, seconds, waited);
    else nap(cell_nap(waited, 1));
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals();
}

PyObject *until(Attempt step, Attempt awaited, void *context, const Deadline *deadline) {
    PyObject *answer = step(context);
    PyObject *range = is_blocked(answer) ? range_open("xipc.wait") : NULL;
    for (double waited = 0; is_blocked(answer);) {
        const double span = deadline_left(deadline, SLICE), start = now();
        const int result = span ? sleep_on(answer, span, waited) : 0;
        Py_DECREF(answer);
        const int over = result < 0 || (!span && timed_out(deadline, awaited(context)) < 0);
        answer = over ? NULL : step(context);
        /* After a sleep that ran its course, the next one need not spin. */
        if (is_blocked(answer)) waited = now() - start < span ? 0 : waited + span;
    }
    range_close(range);
    return answer;
}

static PyObject *call_step(void *args) { return PyObject_CallNoArgs(((PyObject **)args)[0]); }
static PyObject *call_awaited(void *args) { return PyObject_CallNoArgs(((PyObject **)args)[2]); }

/* (step, timeout, awaited) */
static PyObject *py_until(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Deadline deadline;
    if (!expect_arguments(count, 3) || deadline_from(args[1], &deadline) < 0) return NULL;
    return until(call_step, call_awaited, (void *)args, &deadline);
}

static PyObject *py_any_met(PyObject *module, PyObject *list) {
    Blockers read;
    if (read_blockers(list, &read) < 0) return NULL;
    return PyBool_FromLong(read.cell &&
                           (cell_failure(read.cell) || any_reached(read.words, read.count)));
}

PyMethodDef waiting_functions[] = {
    {"until", FAST(py_until), NULL},
    {"any_met", py_any_met, METH_O, NULL},
    {0},
};
