/* The module: the data plane, which runs once for every item. See docs/architecture.md.
 *
 * A file includes and calls only what is below it, and tests/ checks that:
 *
 *   constants.c                  what Python takes from all of them
 *   sharing/  channel/  queue/   the features, which know nothing of each other
 *   arrays/                      tensors, trees and messages
 *   sync/                        drivers, streams, signals and the retirer
 *   binding.h                    Python
 *   core/                        shared pages and the steps on them, with no Python */
#include "binding.h"
#include "constants.h"
#include "core/watch.h"
#include "sharing/claim.h"
#include "sync/guard.h"
#include "sync/retirer.h"
#include "sync/stalls.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TYPES(each)                                                                                \
    each(calls) each(stream) each(cell) each(guard) each(watch) each(timeline) each(retirer)       \
        each(exchange) each(table) each(claim) each(exporter) each(importer) each(bare_lease)      \
            each(anchor) each(turn) each(slot_claim) each(receiver_row) each(sending)              \
                each(reservation) each(receiving) each(message) each(item_memory) each(route)      \
                    each(mapped_region) each(usual) each(board) each(entry) each(lendable)         \
                        each(holding) each(token) each(piece) each(loop) each(run) each(tag)       \
                            each(traced) each(time_limit)
#define DECLARE_TYPE(name) extern TypeDefinition name##_definition;
TYPES(DECLARE_TYPE)

extern PyMethodDef word_functions[], dlpack_functions[], cpu_copy_functions[], layout_functions[],
    tree_functions[], stall_functions[], host_functions[], import_functions[], anchor_functions[],
    deferral_functions[], meta_functions[], pack_functions[], queue_functions[],
    holding_functions[], making_functions[], name_functions[], waiting_functions[], run_functions[],
    fault_functions[], dispatch_key_functions[], segment_functions[], range_functions[];

static PyObject *link_python(PyObject *module, PyObject *args, PyObject *kwargs) {
    PyObject *value;
#define TAKE(name)                                                                                 \
    if (kwargs && (value = PyDict_GetItemString(kwargs, #name)))                                   \
        REPLACE(linked.name, Py_NewRef(value));
    LINKED(TAKE)
    Py_RETURN_NONE;
}

static void count_fork(void) { forks++; }

static void fail_at_exit(int status, void *pid) {
    if (status || (uintptr_t)pid != (uintptr_t)getpid()) return;
    fflush(NULL);
    _exit(1);
}

/* Python's own handlers cannot change the exit status, and ending there would skip the rest. */
static PyObject *spoil_exit_status(PyObject *module, PyObject *unused) {
    return on_exit(fail_at_exit, (void *)(uintptr_t)getpid()) ? PyErr_NoMemory()
                                                              : Py_NewRef(Py_None);
}

static void halt(void *unused) {
    for (;;) pause();
}

/* At exit, Python before 3.14 ends a daemon thread with pthread_exit, which unwinds its stack. That
 * aborts the process if the thread is in C++, as when it frees a tensor, and the garbage collector
 * can have any thread do that. glibc runs a handler whose buffer is off the stack before it unwinds
 * a frame, so the thread stays where it is, as under later Pythons. */
static PyObject *halt_thread_at_exit(PyObject *module, PyObject *unused) {
    static void *buffer[8]; /* every thread writes the same there */
    void (*push)(void *, void (*)(void *), void *) = dlsym(RTLD_DEFAULT, "_pthread_cleanup_push");
    if (push && syscall(SYS_gettid) != getpid()) push(buffer, halt, NULL); /* not for a greenlet */
    Py_RETURN_NONE;
}

static PyMethodDef module_functions[] = {
    {"link", WITH_KEYWORDS(link_python), NULL},
    {"halt_thread_at_exit", halt_thread_at_exit, METH_NOARGS, NULL},
    {"spoil_exit_status", spoil_exit_status, METH_NOARGS, NULL},
    {0}};

static int add_type(PyObject *module, const TypeDefinition *given) {
    const PyType_Slot offered[] = {
        {Py_tp_new, given->init ? (void *)PyType_GenericNew : given->new},
        {Py_tp_init, given->init},
        {Py_tp_dealloc, given->dealloc},
        {Py_tp_traverse, given->traverse},
        {Py_tp_clear, given->clear},
        {Py_tp_repr, given->repr},
        {Py_tp_methods, given->methods},
        {Py_tp_members, given->members},
        {Py_tp_getset, given->properties},
        {Py_tp_call, given->call},
        {Py_nb_bool, given->truth},
        {Py_tp_doc, given->doc}};
    PyType_Slot slots[sizeof offered / sizeof *offered + 1] = {0}, *next = slots;
    for (size_t i = 0; i < sizeof offered / sizeof *offered; i++)
        if (offered[i].pfunc) *next++ = offered[i];
    PyType_Spec spec = {given->name, given->size, 0, Py_TPFLAGS_DEFAULT | given->flags, slots};
    if (given->init) spec.flags |= Py_TPFLAGS_BASETYPE;
    else if (!given->new) spec.flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION;
    if (given->traverse) spec.flags |= Py_TPFLAGS_HAVE_GC;
    *given->made = (PyTypeObject *)PyType_FromSpec(&spec);
    return *given->made ? PyModule_AddType(module, *given->made) : -1;
}

static int fill(PyObject *module) {
    PyMethodDef *functions[] = {
        module_functions,       word_functions,    dlpack_functions,   cpu_copy_functions,
        layout_functions,       tree_functions,    stall_functions,    host_functions,
        import_functions,       anchor_functions,  deferral_functions, meta_functions,
        pack_functions,         queue_functions,   holding_functions,  making_functions,
        name_functions,         waiting_functions, run_functions,      fault_functions,
        dispatch_key_functions, segment_functions, range_functions};
#define ADD_TYPE(name)                                                                             \
    if (add_type(module, &name##_definition) < 0) return -1;
    TYPES(ADD_TYPE)
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
        if (PyModule_AddFunctions(module, functions[i]) < 0) return -1;
    retirer_ends_claims(claim_type, claim_end);
    /* Forks take the mutexes in the reverse of this order, and the guards' comes first. */
    if (pthread_atfork(NULL, NULL, count_fork) || stall_setup() || watch_setup() || guard_setup())
        return discard(PyErr_NoMemory());
    return add_constants(module);
}

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ext", .m_size = -1};

PyMODINIT_FUNC PyInit_ext(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && fill(module) < 0) Py_CLEAR(module);
    return module;
}
