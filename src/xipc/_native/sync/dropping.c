/* See dropping.h. */
#include "sync/dropping.h"

#include <unwind.h>

#define NEAR 12 /* calls, which reach the frame that names an object, or a list of them */
#define FAR 100 /* and through a chain of generators */

enum { NOTHING, TRACEBACK, GENERATOR }; /* what a function of Python's is ending */

static struct {
    void *function;
    int ends;
} enders[5];

typedef struct {
    int calls, outermost;
} Search;

static _Unwind_Reason_Code look_at_call(struct _Unwind_Context *call, void *argument) {
    Search *search = argument;
    void *function = (void *)_Unwind_GetRegionStart(call);
    for (size_t i = 0; function && i < sizeof enders / sizeof *enders; i++)
        if (function == enders[i].function) search->outermost = enders[i].ends;
    return --search->calls ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* The outermost decides, since closing a generator makes a traceback, and frees it. */
static int ended_within(int calls) {
    Search search = {calls, NOTHING};
    _Unwind_Backtrace(look_at_call, &search);
    return search.outermost;
}

int goes_with_a_frame(void) { return ended_within(NEAR) != NOTHING; }

PyObject *cause_of_dropping(PyObject **type, PyObject **error, PyObject **traceback) {
    PyErr_NormalizeException(type, error, traceback);
    return *error ? Py_NewRef(*error) : PyObject_CallNoArgs(PyExc_GeneratorExit);
}

static PyObject *py_goes_with_a_traceback(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(ended_within(FAR) == TRACEBACK);
}

/* The collector may break a cycle at a traceback, or at a frame, which has ended by then. */
static PyObject *py_know_frames(PyObject *module, PyObject *args) {
    PyTypeObject *frame, *generator;
    if (!PyArg_ParseTuple(args, "O!O!", &PyType_Type, &frame, &PyType_Type, &generator))
        return NULL;
    const PyMethodDef *method = PyType_GetSlot(generator, Py_tp_methods);
    while (method && method->ml_name && strcmp(method->ml_name, "close")) method++;
    const __typeof__(enders) found = {{PyType_GetSlot(&PyTraceBack_Type, Py_tp_dealloc), TRACEBACK},
                                      {PyType_GetSlot(&PyTraceBack_Type, Py_tp_clear), TRACEBACK},
                                      {PyType_GetSlot(frame, Py_tp_clear), TRACEBACK},
                                      {PyType_GetSlot(generator, Py_tp_finalize), GENERATOR},
                                      {method ? (void *)method->ml_meth : NULL, GENERATOR}};
    memcpy(enders, found, sizeof enders);
    Py_RETURN_NONE;
}

PyMethodDef dropping_functions[] = {
    {"goes_with_a_traceback", py_goes_with_a_traceback, METH_NOARGS, NULL},
    {"know_frames", py_know_frames, METH_VARARGS, NULL},
    {0},
};
