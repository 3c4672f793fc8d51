/* Clocks, deadlines, futexes and threads. */
#include "native.h"

#include <limits.h>
#include <linux/futex.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

uint64_t this_thread(void) {
    static _Atomic uint64_t threads;
    static _Thread_local uint64_t number;
    return number ? number : (number = atomic_fetch_add(&threads, 1) + 1);
}

int start_thread(void *(*run)(void *)) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for Python's main thread */
    int error = pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_detach(thread);
    return error;
}

static struct timespec span_of(double seconds) {
    return (struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
}

void futex_sleep(_Atomic uint32_t *word, uint32_t seen, double seconds) {
    struct timespec span = span_of(seconds);
    syscall(SYS_futex, word, FUTEX_WAIT, seen, &span, NULL, 0);
}

void futex_wake(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void nap(double seconds) {
    struct timespec span = span_of(seconds);
    nanosleep(&span, NULL);
}

static int read_seconds(PyObject *object, const char *name, double *out) {
    PyObject *number = attribute(object, name);
    if (number) *out = PyFloat_AsDouble(number);
    return discard(number) < 0 || PyErr_Occurred() ? -1 : 0;
}

int deadline_from(PyObject *timeout, Deadline *deadline) {
    if (timeout == Py_None) return *deadline = (Deadline){0, INFINITY}, 0;
    if (PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout)) {
        *deadline = (Deadline){now(), PyFloat_AsDouble(timeout)};
        if (deadline->timeout >= 0) return 0;
        PyErr_Clear();
    }
    /* Python's Deadline takes the other kinds of number, and says what is wrong with the rest. */
    PyObject *made = OBJECT(Py_TYPE(timeout)) == linked.deadline
                         ? Py_NewRef(timeout)
                         : PyObject_CallFunctionObjArgs(linked.deadline, timeout, NULL);
    int failed = !made || read_seconds(made, "start", &deadline->start) ||
                 read_seconds(made, "timeout", &deadline->timeout);
    Py_XDECREF(made);
    return -failed;
}

double deadline_left(const Deadline *deadline, double at_most) {
    double left = deadline->start + deadline->timeout - now();
    return left < 0 ? 0 : left < at_most ? left : at_most;
}

PyObject *deadline_object(const Deadline *deadline) {
    return PyObject_CallFunction(linked.deadline, "dd", deadline->timeout, deadline->start);
}

int timed_out(const Deadline *deadline, PyObject *awaited) {
    PyObject *object = awaited ? deadline_object(deadline) : NULL;
    if (object) RAISE(object, "error", "O", awaited);
    Py_XDECREF(object);
    Py_XDECREF(awaited);
    return -1;
}
