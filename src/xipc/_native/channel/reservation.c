/* See reservation.h. */
#include "channel/reservation.h"
#include "arrays/header.h"
#include "arrays/layout.h"
#include "channel/turn.h"
#include "sync/ranges.h"

#define MOST_OWN 2 /* slots that aliases may keep. Beyond that, the user fills private memory. */

typedef struct {
    PyObject_HEAD
    Sending *sending;
    PyObject *plan; /* ((layout,), (0,), body) */
    PyObject *meta, *timeout;
    Route *route;
    /* These are set within the block. */
    Holding *holding;
    PyObject *array;
    int slot;
} Reservation;

extern PyTypeObject *reservation_type;

/* (plan, meta, framework, stream, timeout) */
PyObject *py_reserve(Sending *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *body =
        expect_arguments(count, 5) && !alert(self) ? PyTuple_GetItem(args[0], 2) : NULL;
    PyObject *meta = body ? encode_meta(args[1], PyBytes_Size(body), HEADER_ROOM) : NULL;
    Route *route = meta ? memory_route(&self->ring.memory, args[2], args[3]) : NULL;
    Reservation *made = route ? (Reservation *)PyType_GenericAlloc(reservation_type, 0) : NULL;
    if (!made) {
        RELEASE(route, meta);
        return NULL;
    }
    made->sending = (Sending *)Py_NewRef(OBJECT(self));
    made->plan = Py_NewRef(args[0]);
    made->meta = meta;
    made->timeout = Py_NewRef(args[4]);
    made->route = route;
    return OBJECT(made);
}

static uint64_t nbytes_of(const Reservation *self) {
    PyObject *layout = PyTuple_GetItem(PyTuple_GetItem(self->plan, 0), 0);
    return PyLong_AsSize_t(PyTuple_GetItem(layout, NBYTES_OF));
}

static PyObject *arrays_for(Reservation *self, const Deadline *deadline, Holding **holding) {
    Sending *sending = self->sending;
    PyObject *layouts = PyTuple_GetItem(self->plan, 0), *offsets = PyTuple_GetItem(self->plan, 1);
    Stream *stream = self->route->stream;
    PyObject *ready = NULL;
    if (sending->own >= MOST_OWN)
        *holding = (Holding *)ASK(sending, "private_holding", "KO", nbytes_of(self), stream);
    else if (!(ready = ring_take_ahead(&sending->ring, self->slot, self->route, layouts, holding)))
        *holding = ring_holding(&sending->ring, self->slot, stream);
    if (!*holding || !expect_type(OBJECT(*holding), holding_type)) return NULL;
    (*holding)->reserved = 1;
    (*holding)->nbytes = nbytes_of(self);
    return ready ? ready : make_arrays(*holding, self->route, layouts, offsets, deadline);
}

static PyObject *reservation_enter(PyObject *object, PyObject *unused) {
    Reservation *self = (Reservation *)object;
    Sending *sending = self->sending;
    Holding *holding = NULL;
    PyObject *array = NULL;
    Deadline deadline;
    if (deadline_from(self->timeout, &deadline) < 0 || begin(sending, &deadline) < 0) return NULL;
    PyObject *range = range_open("xipc.reserve");
    if ((self->slot = acquire(sending, nbytes_of(self), self->route->stream, &deadline, 1)) >= 0)
        array = arrays_for(self, &deadline, &holding);
    range_close(range);
    if (array) REPLACE(array, Py_XNewRef(PyList_GetItem(array, 0)));
    if (!array) {
        Py_XDECREF(OBJECT(holding));
        end_turn(&sending->ring);
        return NULL;
    }
    self->holding = holding;
    self->array = Py_NewRef(array);
    return array;
}

static void own_slot_returned(SlotClaim *claim) {
    Sending *sending = (Sending *)claim->ring;
    sending->slot[claim->slot].state = FREE_SLOT;
    sending->own--;
    sending->busy--;
}

/* The slot's next message follows the last stream, so that one's work need not be waited for. */
static void note_last_alias(Holding *holding) {
    Sending *sending = (Sending *)((SlotClaim *)holding->kept)->ring;
    holding->in_order = !sending->ring.turn && same_stream(holding->stream, sending->last_stream);
    sending->unpublished |= holding->in_order;
    sending->attempts += (uint64_t)holding->in_order;
}

static int lies_in_its_slot(const Reservation *self, const Holding *holding) {
    return holding->memory == self->sending->ring.places[self->slot].memory;
}

/* Leaves the slot to the holding, whose arrays or other streams may still write it. */
static void leave_slot(Reservation *self, Holding *holding) {
    Sending *sending = self->sending;
    if (!holding_is_reached(holding) || !lies_in_its_slot(self, holding)) return;
    sending->slot[self->slot].state = OWN;
    sending->own++;
    sending->busy++;
    if (!ring_claim(&sending->ring, holding, self->slot, own_slot_returned))
        holding->unreached = note_last_alias;
}

static int send_filled(Reservation *self, Holding *holding) {
    Sending *sending = self->sending;
    Stream *stream = self->route->stream;
    const uint64_t nbytes = nbytes_of(self);
    const int in_its_slot = lies_in_its_slot(self, holding), copies = holding->kept != NULL;
    int slot = self->slot;
    Deadline deadline;
    sending->cleared = (char)(copies && in_its_slot);
    if (copies && in_its_slot &&
        (deadline_from(self->timeout, &deadline) < 0 ||
         (slot = acquire(sending, nbytes, stream, &deadline, 1)) < 0))
        return -1;
    const Copy copy = {slot_address(sending, slot), holding->memory->ptr + holding->offset, nbytes};
    /* The CPU can write an alias in host memory at any moment, so there the copy must be done. */
    const int must_finish = copies && holding->memory->on_host && !stream->is_inline;
    if ((copies && nbytes && stream_copy(stream, &copy, 1) < 0) ||
        (must_finish && CALL(stream, "synchronize", "") < 0) ||
        discard(publish(sending, slot, stream, MESSAGE, PyTuple_GetItem(self->plan, 2), self->meta,
                        MAYBE_IDLE)) < 0)
        return -1;
    sending->sent_bytes += nbytes;
    return 0;
}

/* 1 if `mark_sent` is to follow. A framework finds aliases by counting references, so the call
 * must add no tuple's. */
static int take_back(PyObject *array, PyObject *maker) {
    static PyObject *name;
    if (maker == Py_None) return CALL(array, "close", "");
    if (!name && !(name = PyUnicode_InternFromString("take_back"))) return -1;
    PyObject *answer = PyObject_CallMethodObjArgs(maker, name, array, NULL);
    const int emptied = answer == Py_True;
    return discard(answer) < 0 ? -1 : emptied;
}

/* An exception that was already raised stays the one that is raised. */
static int mark_sent(const Reservation *self, PyObject *array) {
    static PyObject *name;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *layout = PyTuple_GetItem(PyTuple_GetItem(self->plan, 0), 0);
    if (!name) name = PyUnicode_InternFromString("mark_sent");
    const int result =
        name ? discard(PyObject_CallMethodObjArgs(self->route->maker, name, array, layout, NULL))
             : -1;
    if (type) PyErr_Restore(type, error, traceback);
    return result;
}

/* Does for the next reservation what it can, while the receivers work on this one. */
static int prepare_next(const Reservation *self) {
    Sending *sending = self->sending;
    Ring *ring = &sending->ring;
    if (ring_make_ahead(ring, ring_next_slot(ring, sending->latest_slot), self->route,
                        PyTuple_GetItem(self->plan, 0), PyTuple_GetItem(self->plan, 1)) < 0)
        return -1;
    if (sending->busy >= ring->slots && sending->total == ring->slots) survey(sending);
    return 0;
}

static PyObject *reservation_exit(Reservation *self, PyObject *const *args, Py_ssize_t count) {
    Sending *sending = self->sending;
    Holding *holding = self->holding;
    if (!expect_arguments(count, 3)) return NULL;
    if (!holding) Py_RETURN_NONE;
    const int sends = args[0] == Py_None;
    self->holding = NULL;
    holding->reserved = 0;
    const int emptied = take_back(self->array, self->route->maker);
    PyObject *sent = emptied > 0 ? Py_NewRef(self->array) : NULL;
    Py_CLEAR(self->array);
    int result = emptied < 0 ? -1 : sends ? holding_rejoin(holding) : 0;
    leave_slot(self, holding);
    if (!result && sends) {
        PyObject *range = range_open("xipc.send");
        result = send_filled(self, holding);
        range_close(range);
    }
    end_turn(&sending->ring);
    if (sent) result |= mark_sent(self, sent);
    RELEASE(sent, holding);
    if (result < 0) return NULL;
    if (sending->last_plan == self->plan && sends && prepare_next(self) < 0) return NULL;
    REPLACE(sending->last_plan, Py_NewRef(self->plan));
    Py_RETURN_NONE;
}

static void reservation_dealloc(Reservation *self) {
    Py_XDECREF(self->array);
    if (self->holding) {
        leave_slot(self, self->holding);
        end_turn(&self->sending->ring);
    }
    RELEASE(self->holding, self->plan, self->meta, self->timeout, self->route, self->sending);
    free_instance(OBJECT(self));
}

static PyMethodDef reservation_methods[] = {
    {"__enter__", reservation_enter, METH_NOARGS, NULL},
    {"__exit__", FAST(reservation_exit), NULL},
    {0},
};

DEFINE_TYPE(reservation, Reservation, .name = IN_EXT("Reservation"), .dealloc = reservation_dealloc,
            .methods = reservation_methods);
