/* See ring.h. */
#include "channel/ring.h"
#include "arrays/exchange.h"

int ring_init(Ring *ring, PyObject *fields) {
    PyObject *memory, *filled, *kept;
    if (!parse_fields(fields, "OO!OO&O&O&ii",
                      KEYWORDS("memory", "filled", "kept", "control", "slot_bytes", "stride",
                               "slots", "max_held"),
                      &memory, timeline_type, &filled, &kept, as_address, &ring->control, as_u64,
                      &ring->slot_bytes, as_u64, &ring->stride, &ring->slots, &ring->max_held) ||
        memory_init(&ring->memory, memory) < 0)
        return -1;
    ring->filled = (Timeline *)Py_NewRef(filled);
    ring->kept = Py_NewRef(kept);
    ring->born = forks;
    return 0;
}

void ring_clear(Ring *ring) {
    RELEASE(ring->ahead.tensors, ring->ahead.layouts, ring->filled, ring->kept, ring->last_stream);
    memory_clear(&ring->memory);
}

int ring_check_fork(const Ring *ring) {
    return ring->born == forks ? 0 : raise_made(PyObject_CallNoArgs(linked.inherited));
}

int ring_check_slot(const Ring *ring, int slot) {
    if (slot >= 0 && slot < ring->slots) return 0;
    return fail(PyExc_IndexError, "there is no slot %d", slot);
}

/* Orders `stream` after the end's last one, since both write the same signal and its values must
 * rise. That is needed only while the last stream has work of this end `pending`. */
int ring_switch(Ring *ring, Stream *stream, int pending, const Deadline *deadline) {
    if (same_stream(ring->last_stream, stream)) return 0;
    if (pending && ring->last_stream && !ring->last_stream->is_inline) {
        PyObject *limit = deadline_object(deadline);
        if (!limit || CALL(ring, "follow", "OON", ring->last_stream, stream, limit) < 0) return -1;
    }
    REPLACE(ring->last_stream, Py_NewRef(OBJECT(stream)));
    return 0;
}

static PyObject *tensors_of(Ring *ring, int slot, PyObject *exchange, PyObject *layouts,
                            PyObject *offsets) {
    return memory_tensors(&ring->memory, ring->memory.storage, (uint64_t)slot * ring->stride,
                          exchange, layouts, offsets);
}

/* Making a tensor is most of a message's cost, above all when the caches are cold after a sleep. An
 * end that has seen the same layouts twice makes the next slot's tensors while it has time to. */
void ring_make_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts,
                     PyObject *offsets) {
    if (!memory_makes_tensors(&ring->memory, route) ||
        (ring->ahead.tensors && ring->ahead.slot == slot && ring->ahead.layouts == layouts))
        return;
    const int inference = exchange_in_inference_mode(route->exchange);
    PyObject *tensors =
        inference < 0 ? NULL : tensors_of(ring, slot, route->exchange, layouts, offsets);
    if (!tensors || tensors == Py_None) {
        PyErr_Clear();
        return Py_XDECREF(tensors);
    }
    PyObject *before[] = {ring->ahead.tensors, ring->ahead.layouts};
    ring->ahead.tensors = tensors;
    ring->ahead.layouts = Py_NewRef(layouts);
    ring->ahead.slot = slot;
    ring->ahead.inference = inference;
    RELEASE(before[0], before[1]);
}

/* A tensor that was made in PyTorch's inference mode cannot be written outside it. */
static PyObject *take_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts) {
    PyObject *tensors = ring->ahead.tensors;
    if (!tensors || ring->ahead.slot != slot || ring->ahead.layouts != layouts) return NULL;
    ring->ahead.tensors = NULL;
    if (ring->ahead.inference && exchange_in_inference_mode(route->exchange) < 1) {
        PyErr_Clear();
        Py_CLEAR(tensors);
    }
    return tensors;
}

PyObject *ring_arrays(Ring *ring, int slot, const Route *route, PyObject *layouts,
                      PyObject *offsets, const Deadline *deadline, PyObject **use) {
    if (memory_makes_tensors(&ring->memory, route)) {
        PyObject *tensors = take_ahead(ring, slot, route, layouts);
        if (!tensors) tensors = tensors_of(ring, slot, route->exchange, layouts, offsets);
        if (tensors != Py_None) return tensors;
        Py_DECREF(tensors);
    }
    PyObject *arrays = NULL, *made, *limit = deadline_object(deadline);
    if (!limit) return NULL;
    PyObject *pair = ASK(ring, "arrays", "KOOOON", (uint64_t)slot * ring->stride, route->stream,
                         route->maker, layouts, offsets, limit);
    if (pair && PyArg_ParseTuple(pair, "O!O", &PyList_Type, &arrays, &made))
        REPLACE(*use, Py_NewRef(made));
    else arrays = NULL;
    Py_XINCREF(arrays);
    Py_XDECREF(pair);
    return arrays;
}

/* Where things are in a receiver's row, for Python's steps on it. */

static PyObject *slice_of(size_t start, size_t next, size_t stop) {
    return PyObject_CallFunction(OBJECT(&PySlice_Type), "nnn", start, stop, next - start);
}

static PyObject *py_released_words(PyObject *module, PyObject *argument) {
    uint64_t slots;
    return as_u64(argument, &slots) ? slice_of(RELEASED(0), RELEASED(1), RELEASED(slots)) : NULL;
}

static PyObject *py_ticket_words(PyObject *module, PyObject *argument) {
    uint64_t slots;
    return as_u64(argument, &slots) ? slice_of(TICKET(0), TICKET(1), TICKET(slots)) : NULL;
}

static PyObject *py_row_bytes(PyObject *module, PyObject *argument) {
    uint64_t slots;
    return as_u64(argument, &slots) ? PyLong_FromSize_t(sizeof slots * ROW_WORDS(slots)) : NULL;
}

PyMethodDef ring_functions[] = {
    {"released_words", py_released_words, METH_O, NULL},
    {"ticket_words", py_ticket_words, METH_O, NULL},
    {"row_bytes", py_row_bytes, METH_O, NULL},
    {0},
};
