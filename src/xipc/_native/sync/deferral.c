/* Putting off Python's signal handlers, for steps that Ctrl-C must not cut in two.
 *
 * Python runs a handler as any call returns, so no `try` can cover the moment between a system call
 * and the statement that stores its file descriptor. Blocking the signal does not help, as another
 * thread would take it. So each handler is replaced, for the time, by one that only takes note. */

#include "binding.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Only the main thread runs handlers, and only it changes these. */
static PyObject *handlers[NSIG], *stand_in;
static char replaced[NSIG], restored[NSIG], arrived[NSIG];
static int depth, deferring;
static unsigned born;
static unsigned long main_thread;

static int is_deferring(void) { return deferring && born == forks; }

/* (signal, frame) */
static PyObject *take_note(PyObject *self, PyObject *args) {
    PyObject *frame;
    int number;
    if (!PyArg_ParseTuple(args, "iO", &number, &frame)) return NULL;
    if (number < 1 || number >= NSIG || !handlers[number]) Py_RETURN_NONE;
    if (!is_deferring()) return PyObject_CallObject(handlers[number], args);
    arrived[number] = 1;
    Py_RETURN_NONE;
}

static PyMethodDef take_note_definition = {"take_note", take_note, METH_VARARGS, NULL};

/* Python would also reset the signal's flags, and any C handler that a library has put in front. */
static int set_handler(int number, PyObject *handler) {
    struct sigaction action;
    sigaction(number, NULL, &action);
    const int result = discard(PyObject_CallFunction(linked.set_handler, "iO", number, handler));
    sigaction(number, &action, NULL);
    return result;
}

static int replace_handlers(void) {
    if (!stand_in && !(stand_in = PyCFunction_New(&take_note_definition, NULL))) return -1;
    for (int number = 1; number < NSIG; number++) {
        PyObject *handler = PyObject_CallFunction(linked.get_handler, "i", number);
        int result = handler ? 0 : -1;
        if (handler && handler != stand_in && PyCallable_Check(handler)) {
            REPLACE(handlers[number], Py_NewRef(handler));
            result = set_handler(number, stand_in);
        }
        replaced[number] = !result && PyCallable_Check(handler);
        restored[number] = 0;
        Py_XDECREF(handler);
        if (result < 0) return -1;
    }
    return 0;
}

/* The first exception of several. It is raised once all the steps have been taken. */
typedef struct {
    PyObject *type, *error, *traceback;
} Raised;

static void put_aside(Raised *raised) {
    if (raised->type) PyErr_Clear();
    else PyErr_Fetch(&raised->type, &raised->error, &raised->traceback);
}

static void restore_handlers(Raised *raised) {
    for (int number = 1; number < NSIG; number++) {
        /* Setting a handler runs those that are due, and fails if one raises. */
        for (int tries = 0; replaced[number] && tries < NSIG; tries++) {
            PyObject *present = PyObject_CallFunction(linked.get_handler, "i", number);
            restored[number] = present == stand_in && !set_handler(number, handlers[number]);
            if (restored[number] || (present && present != stand_in)) replaced[number] = 0;
            else put_aside(raised);
            Py_XDECREF(present);
        }
    }
}

static void run_arrived(Raised *raised) {
    for (int number = 1; number < NSIG; number++) {
        if (!arrived[number]) continue;
        arrived[number] = 0;
        PyObject *frame = OBJECT(PyEval_GetFrame());
        PyObject *handler = Py_NewRef(handlers[number]);
        if (discard(PyObject_CallFunction(handler, "iO", number, frame ? frame : Py_None)))
            put_aside(raised);
        Py_DECREF(handler);
    }
}

/* A handler may refer to much: asyncio's keeps the main task, with its result or exception. */
static void forget_handlers(void) {
    for (int number = 1; number < NSIG; number++) {
        if (!restored[number]) continue;
        restored[number] = 0;
        Py_CLEAR(handlers[number]);
    }
}

/* A handler's exception takes the place of the call's result, or of its exception. */
static PyObject *outcome(PyObject *result, Raised *of_the_call, Raised *of_a_handler) {
    Raised *raised = of_a_handler->type ? of_a_handler : of_the_call;
    if (!raised->type) return result;
    Py_XDECREF(result);
    if (raised != of_the_call)
        RELEASE(of_the_call->type, of_the_call->error, of_the_call->traceback);
    PyErr_Restore(raised->type, raised->error, raised->traceback);
    return NULL;
}

static PyObject *call_first(PyObject *args) {
    PyObject *call = PyTuple_GetItem(args, 0);
    PyObject *rest = call ? PyTuple_GetSlice(args, 1, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = rest ? PyObject_CallObject(call, rest) : NULL;
    Py_XDECREF(rest);
    return result;
}

static int on_the_main_thread(void) {
    if (born != forks) {
        born = forks;
        main_thread = depth = deferring = 0;
        memset(arrived, 0, sizeof arrived);
    }
    if (!main_thread && syscall(SYS_gettid) == getpid()) main_thread = PyThread_get_thread_ident();
    return main_thread == PyThread_get_thread_ident();
}

/* (call, *arguments) */
static PyObject *uninterrupted(PyObject *module, PyObject *args) {
    if (!on_the_main_thread() || deferring) return call_first(args);
    Raised of_the_call = {0}, of_a_handler = {0};
    deferring = 1;
    int ready = depth++ || !replace_handlers();
    if (!ready && PyErr_ExceptionMatches(PyExc_ValueError)) { /* Python is another thread's */
        PyErr_Clear();
        ready = 1;
    }
    PyObject *result = ready ? call_first(args) : NULL;
    put_aside(&of_the_call);
    if (depth && !--depth) restore_handlers(&of_a_handler);
    deferring = 0;
    run_arrived(&of_a_handler);
    if (!depth) forget_handlers();
    return outcome(result, &of_the_call, &of_a_handler);
}

/* (call, *arguments), for a wait inside an uninterrupted call. */
static PyObject *interruptible(PyObject *module, PyObject *args) {
    if (!is_deferring() || !on_the_main_thread()) return call_first(args);
    Raised of_the_call = {0}, of_a_handler = {0};
    deferring = 0;
    run_arrived(&of_a_handler);
    PyObject *result = of_a_handler.type ? NULL : call_first(args);
    put_aside(&of_the_call);
    deferring = 1;
    return outcome(result, &of_the_call, &of_a_handler);
}

PyMethodDef deferral_functions[] = {
    {"uninterrupted", uninterrupted, METH_VARARGS, NULL},
    {"interruptible", interruptible, METH_VARARGS, NULL},
    {0},
};
