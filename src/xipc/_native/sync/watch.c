/* Watch: a watch of core/watch.h, which lasts until it is dropped. */
#include "core/watch.h"
#include "sync/cell.h"

#include <errno.h>

typedef struct {
    PyObject_HEAD
    PyObject *file, *cell; /* they keep the fd open, and the page mapped */
    Watch watch;
} WatchObject;

static PyObject *watch_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *file, *cell;
    uint64_t value;
    int of;
    if (!PyArg_ParseTuple(args, "OO!O&i", &file, cell_type, &cell, as_u64, &value, &of))
        return NULL;
    const int fd = PyObject_AsFileDescriptor(file);
    WatchObject *self = fd < 0 ? NULL : (WatchObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->file = Py_NewRef(file);
    self->cell = Py_NewRef(cell);
    const int error = watch_start(&self->watch, fd, cell_in(cell), value, of);
    if (!error) return OBJECT(self);
    Py_DECREF(OBJECT(self));
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static void watch_dealloc(WatchObject *self) {
    watch_stop(&self->watch);
    RELEASE(self->cell, self->file);
    free_instance(OBJECT(self));
}

static PyObject *py_rang(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(watch_rang(&((WatchObject *)self)->watch));
}

static PyMethodDef watch_methods[] = {{"rang", py_rang, METH_NOARGS, NULL}, {0}};

DEFINE_TYPE(watch, WatchObject, .name = IN_EXT("Watch"), .new = watch_new, .dealloc = watch_dealloc,
            .methods = watch_methods);
