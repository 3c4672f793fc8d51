/* Holder: the base of an Item or a Reply. It tells its entry if the cycle collector has found it.
 *
 * A kept exception is often part of a cycle, and the collector may then drop the item first. */
#include "queue/entry.h"

typedef struct {
    PyObject_HEAD
    PyObject *entry;
} Holder;

/* One that has lost its last reference has only the finaliser's. */
static void holder_finalize(Holder *self) {
    if (Py_REFCNT(OBJECT(self)) > 1 && self->entry && Py_TYPE(self->entry) == entry_type)
        ((Entry *)self->entry)->collected = 1;
}

static int holder_init(Holder *self, PyObject *args, PyObject *kwargs) { return 0; }

static void holder_dealloc(Holder *self) {
    Py_XDECREF(self->entry);
    free_instance(OBJECT(self));
}

static PyMemberDef holder_members[] = {{"_entry", T_OBJECT_EX, offsetof(Holder, entry), 0, NULL},
                                       {0}};

DEFINE_TYPE(holder, Holder, .name = IN_EXT("Holder"), .init = holder_init,
            .finalize = holder_finalize, .dealloc = holder_dealloc, .members = holder_members);
