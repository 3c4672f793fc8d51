/* What every file that Python calls has in common. No other header includes Python.h.
 *
 * Rules for those files:
 * - A function needs the GIL unless its comment says otherwise. The GIL guards each object's
 *   private fields, so code that neither releases it nor calls Python is one atomic step.
 * - An int result is -1 with an exception set. Errors are worded in Python.
 * - Only Message takes part in cycle collection. What the other types hold is therefore never
 *   finalised before they are. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

/* The Python objects that C calls. Their modules hand them over with `ext.link`. */
#define LINKED(each)                                                                               \
    each(deadline) each(inherited) each(malformed) each(has_stopped) each(layout_of) each(form_of) \
        each(too_much_metadata) each(ordered_dict) each(encode) each(decode_any)                   \
            each(decode_entry) each(decode_body) each(astuple) each(region) each(array_leaf)       \
                each(encode_special) each(decode_special) each(take_apart) each(restore)           \
                    each(get_handler) each(set_handler) each(ties_by_keeper) each(retirer)         \
                        each(held_array) each(follow) each(runners) each(take_segment)             \
                            each(own_packages) each(seconds)
#define AS_FIELD(name) PyObject *name;
extern struct Linked {
    LINKED(AS_FIELD)
} linked;

/* What module.c makes a type from. One with an `init` can be subclassed, and one with neither that
 * nor a `new` is made only in C. */
typedef struct {
    PyTypeObject **made;
    const char *name;
    int size;
    unsigned flags;
    void *new, *init, *dealloc, *traverse, *clear, *repr, *methods, *members, *properties, *doc;
    void *call, *truth;
} TypeDefinition;

/* Defines `prefix_type`. List the prefix in module.c too. */
#define DEFINE_TYPE(prefix, Instance, ...)                                                         \
    PyTypeObject *prefix##_type;                                                                   \
    TypeDefinition prefix##_definition = {&prefix##_type, .size = sizeof(Instance), __VA_ARGS__}
#define IN_EXT(name) "xipc._native.ext." name

typedef struct {
    const char *name; /* NULL ends a list of them */
    uint64_t value;
} Named;

PyObject *dict_of(const Named *numbers);

extern unsigned forks; /* the number of forks in this process's ancestry */

#define OBJECT(pointer) ((PyObject *)(pointer))
#define FAST(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL
#define WITH_KEYWORDS(function)                                                                    \
    (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS
#define KEYWORDS(...) ((char *[]){__VA_ARGS__, NULL})
#define FIELD(type, name, kind) {#name, kind, offsetof(type, name), READONLY, NULL}
#define WRITABLE_FIELD(type, name, kind) {#name, kind, offsetof(type, name), 0, NULL}
#define REPLACE(field, value)                                                                      \
    do {                                                                                           \
        PyObject *before_ = OBJECT(field);                                                         \
        (field) = (void *)(value);                                                                 \
        Py_XDECREF(before_);                                                                       \
    } while (0)
#define RELEASE(...)                                                                               \
    release_all((void *[]){__VA_ARGS__}, sizeof((void *[]){__VA_ARGS__}) / sizeof(void *))

void release_all(void **objects, size_t count); /* Py_XDECREF for each */
/* For a fast path that has failed. Python's general path will meet the same error and word it, so
 * this clears it and gives None. It gives NULL for KeyboardInterrupt and the like. */
PyObject *none_unless_interrupted(void);
/* As that, after Python code, in which a signal's handler may raise anything. It clears only a
 * TypeError or a ValueError. */
PyObject *none_if_refused(void);
/* For a finaliser whose call of Python has failed. Ctrl-C is raised again, just afterwards. */
void report_in_finaliser(void);
/* Given what a finaliser has fetched: that exception, or else a GeneratorExit. */
PyObject *cause_of_dropping(PyObject **type, PyObject **error, PyObject **traceback);
int as_address(PyObject *object, void *out); /* an "O&" converter */
int as_u64(PyObject *object, void *out);     /* another; both give 0 on failure */
int expect_arguments(Py_ssize_t given, Py_ssize_t count);
int expect_type(PyObject *object, PyTypeObject *type);
void free_instance(PyObject *self);
int discard(PyObject *result); /* 0, or -1 if the call that gave `result` raised */
int fail(PyObject *type, const char *format, ...); /* raises; always -1 */
int raise_made(PyObject *exception);               /* always -1; takes over the reference */
/* These intern `name`. Python's own helpers make a new string each time, which misses the type
 * cache and then stays in it. */
PyObject *attribute(PyObject *object, const char *name);
int u64_attribute(PyObject *object, const char *name, uint64_t *out); /* 0 on failure */
PyObject *call_method(PyObject *object, const char *name,
                      PyObject *arguments); /* steals `arguments` */
/* As PyArg_ParseTupleAndKeywords, for a dict that is itself an argument. */
int parse_fields(PyObject *dict, const char *format, char **names, ...);
#define ASK(object, method, format, ...)                                                           \
    call_method(OBJECT(object), method, Py_BuildValue("(" format ")", ##__VA_ARGS__))
#define RAISE(...) raise_made(ASK(__VA_ARGS__))
static inline PyObject *raising(int failure) { return NULL; } /* for `return raising(RAISE(...))` */
#define CALL(...) discard(ASK(__VA_ARGS__))
#define MALFORMED(...)                                                                             \
    raise_made(PyObject_CallFunction(linked.malformed, "N", PyUnicode_FromFormat(__VA_ARGS__)))
