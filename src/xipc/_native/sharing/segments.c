/* The functions that a framework's caching allocator calls for memory. See memory/segments.py. */
#include "binding.h"

#include <pthread.h>

typedef struct Freed {
    struct Freed *next;
    void *ptr;
} Freed;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news = PTHREAD_COND_INITIALIZER;
static Freed *freed;

/* Its caller must hold no lock that a thread with the GIL could be waiting for. */
static void *take(size_t nbytes, int device, void *stream) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(linked.take_segment, "niN", (Py_ssize_t)nbytes, device,
                                             PyLong_FromVoidPtr(stream));
    void *ptr = NULL;
    if (!result || !as_address(result, &ptr)) report_in_finaliser();
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return ptr;
}

/* This one is called under the allocator's lock, so it must not wait for the GIL. */
static void give_back(void *ptr, size_t nbytes, int device, void *stream) {
    Freed *one = malloc(sizeof *one);
    if (!one) return;
    pthread_mutex_lock(&mutex);
    *one = (Freed){freed, ptr};
    freed = one;
    pthread_cond_signal(&news);
    pthread_mutex_unlock(&mutex);
}

static PyObject *await_freed_segment(PyObject *module, PyObject *unused) {
    PyThreadState *state = PyEval_SaveThread();
    pthread_mutex_lock(&mutex);
    while (!freed) pthread_cond_wait(&news, &mutex);
    pthread_mutex_unlock(&mutex);
    PyEval_RestoreThread(state);
    Py_RETURN_NONE;
}

static PyObject *pop_freed_segment(PyObject *module, PyObject *unused) {
    pthread_mutex_lock(&mutex);
    Freed *one = freed;
    if (one) freed = one->next;
    pthread_mutex_unlock(&mutex);
    void *ptr = one ? one->ptr : NULL;
    free(one);
    return PyLong_FromVoidPtr(ptr);
}

static void forget_in_child(void) {
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    news = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    freed = NULL;
}

static PyObject *segment_functions_at(PyObject *module, PyObject *unused) {
    static int prepared;
    if (!prepared && pthread_atfork(NULL, NULL, forget_in_child)) return PyErr_NoMemory();
    prepared = 1;
    return Py_BuildValue("NN", PyLong_FromVoidPtr((void *)take),
                         PyLong_FromVoidPtr((void *)give_back));
}

PyMethodDef segment_functions[] = {
    {"segment_functions_at", segment_functions_at, METH_NOARGS, NULL},
    {"await_freed_segment", await_freed_segment, METH_NOARGS, NULL},
    {"pop_freed_segment", pop_freed_segment, METH_NOARGS, NULL},
    {0},
};
