/* See ring.h. */
#include "channel/ring.h"
#include "arrays/exchange.h"

int ring_init(Ring *ring, PyObject *fields) {
    PyObject *memory, *filled, *kept;
    if (!parse_fields(fields, "OO!OO&ii",
                      KEYWORDS("memory", "filled", "kept", "control", "slots", "max_held"), &memory,
                      timeline_type, &filled, &kept, as_address, &ring->control, &ring->slots,
                      &ring->max_held) ||
        memory_init(&ring->memory, memory) < 0)
        return -1;
    ring->filled = (Timeline *)Py_NewRef(filled);
    ring->kept = Py_NewRef(kept);
    ring->born = forks;
    ring->places = calloc(POOL_SLOTS, sizeof *ring->places);
    return ring->places ? 0 : discard(PyErr_NoMemory());
}

static void drop_ahead(Ring *ring) {
    void *before[] = {ring->ahead.arrays, ring->ahead.layouts, ring->ahead.maker,
                      ring->ahead.holding};
    memset(&ring->ahead, 0, sizeof ring->ahead);
    release_all(before, 4);
}

void ring_clear(Ring *ring) {
    drop_ahead(ring);
    for (int slot = 0; slot < ring->extent; slot++)
        RELEASE(ring->places[slot].memory, ring->places[slot].kept);
    free(ring->places);
    RELEASE(ring->filled, ring->kept);
    memory_clear(&ring->memory);
}

int ring_check_fork(const Ring *ring) {
    return ring->born == forks ? 0 : raise_made(PyObject_CallNoArgs(linked.inherited));
}

int ring_check_slot(const Ring *ring, int slot) {
    if (slot >= 0 && slot < ring->extent && ring->places[slot].memory) return 0;
    return fail(PyExc_IndexError, "there is no slot %d", slot);
}

void ring_note_change(Ring *ring) {
    Cell cell = {.shared = &ring->changes};
    cell_raise(&cell, &ring->changes.value, atomic_load(&ring->changes.value) + 1);
}

PyObject *ring_await_change(Ring *ring) {
    return add_blocker(Py_None, OBJECT(ring), &ring->changes, &ring->changes.value,
                       atomic_load(&ring->changes.value) + 1, HOST_WORD);
}

int ring_add_segment(Ring *ring, PyObject *fields, int *first, int *count) {
    PyObject *memory, *kept;
    char *headers;
    uint64_t segment, stride, nbytes;
    if (!parse_fields(
            fields, "O&iO!O&O&O&O",
            KEYWORDS("number", "count", "memory", "stride", "slot_bytes", "headers", "kept"),
            as_u64, &segment, count, lendable_type, &memory, as_u64, &stride, as_u64, &nbytes,
            as_address, &headers, &kept))
        return -1;
    *first = (int)(segment % POOL_SLOTS);
    if (*count < 1 || *count > POOL_SLOTS - *first) return MALFORMED("a channel has no such slots");
    if (ring->places[*first].segment == segment) return 0;
    for (int slot = *first; slot < *first + *count; slot++)
        if (ring->places[slot].memory) return MALFORMED("a channel's segments overlap");
    for (int i = 0; i < *count; i++)
        ring->places[*first + i] = (SlotPlace){
            (Lendable *)Py_NewRef(memory), Py_NewRef(kept), headers + (size_t)i * HEADER_BYTES,
            (uint64_t)i * stride,          nbytes,          segment};
    if (ring->extent < *first + *count) ring->extent = *first + *count;
    return 0;
}

void ring_drop_segment(Ring *ring, uint64_t segment) {
    const int first = (int)(segment % POOL_SLOTS);
    const SlotPlace last = ring->places[first];
    if (last.segment != segment || !last.memory) return;
    for (int slot = first; slot < ring->extent && ring->places[slot].segment == segment; slot++) {
        if (slot > first) RELEASE(last.memory, last.kept); /* no finaliser runs in this loop */
        ring->places[slot] = (SlotPlace){0};
    }
    drop_ahead(ring);
    RELEASE(last.memory, last.kept);
}

int ring_next_slot(const Ring *ring, int slot) {
    for (int step = 1; step < ring->extent; step++) {
        const int next = (slot + step) % ring->extent;
        if (ring->places[next].nbytes == ring->places[slot].nbytes) return next;
    }
    return slot;
}

Holding *ring_holding(Ring *ring, int slot, Stream *stream) {
    const SlotPlace *place = &ring->places[slot];
    if (place->memory)
        return holding_new(place->memory, place->offset, place->nbytes, stream, NULL);
    MALFORMED("a message in a slot that has been given back");
    return NULL;
}

static int has_ahead(const Ring *ring, int slot, const Route *route, PyObject *layouts) {
    return ring->ahead.arrays && ring->ahead.slot == slot && ring->ahead.layouts == layouts &&
           ring->ahead.maker == route->maker;
}

/* Making an array is most of a message's cost, above all when the caches are cold after a sleep. An
 * end that has seen the same layouts twice makes the next slot's arrays while it has time to. */
int ring_make_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts,
                    PyObject *offsets) {
    const Lendable *memory = ring->places[slot].memory;
    if (!memory || !can_make_ahead(route, memory) || has_ahead(ring, slot, route, layouts))
        return 0;
    const int inference =
        route->exchange == Py_None ? 0 : exchange_in_inference_mode(route->exchange);
    Holding *holding = inference < 0 ? NULL : ring_holding(ring, slot, route->stream);
    PyObject *arrays =
        holding ? make_arrays(holding, route, layouts, offsets, &(Deadline){0, 0}) : NULL;
    if (!arrays) {
        Py_XDECREF(OBJECT(holding));
        return discard(none_if_refused());
    }
    drop_ahead(ring);
    if (ring->ahead.arrays || holding->memory != ring->places[slot].memory) {
        RELEASE(arrays, holding);
        return 0;
    }
    holding_hide(holding, 1);
    ring->ahead.arrays = arrays;
    ring->ahead.layouts = Py_NewRef(layouts);
    ring->ahead.maker = Py_NewRef(route->maker);
    ring->ahead.holding = holding;
    ring->ahead.slot = slot;
    ring->ahead.inference = inference;
    return 0;
}

PyObject *ring_take_ahead(Ring *ring, int slot, const Route *route, PyObject *layouts,
                          Holding **holding) {
    PyObject *arrays = ring->ahead.arrays;
    if (!has_ahead(ring, slot, route, layouts) || ring->ahead.holding->stream != route->stream)
        return NULL;
    const int inference = ring->ahead.inference;
    holding_hide(*holding = ring->ahead.holding, 0);
    ring->ahead.arrays = NULL;
    ring->ahead.holding = NULL;
    drop_ahead(ring);
    /* A tensor that was made in PyTorch's inference mode cannot be written outside it. */
    if (!inference || exchange_in_inference_mode(route->exchange) > 0) return arrays;
    PyErr_Clear();
    Py_DECREF(arrays);
    Py_CLEAR(*holding);
    return NULL;
}

static void slot_claim_dealloc(SlotClaim *self) {
    if (self->ring->born == forks) self->ended(self);
    Py_DECREF(OBJECT(self->ring));
    free_instance(OBJECT(self));
}

DEFINE_TYPE(slot_claim, SlotClaim, .name = IN_EXT("SlotClaim"), .dealloc = slot_claim_dealloc);

int ring_claim(Ring *ring, Holding *holding, int slot, void (*ended)(SlotClaim *)) {
    SlotClaim *claim = (SlotClaim *)PyType_GenericAlloc(slot_claim_type, 0);
    if (!claim) return -1;
    claim->ring = (Ring *)Py_NewRef(OBJECT(ring));
    claim->slot = slot;
    claim->ended = ended;
    holding->kept = OBJECT(claim);
    return 0;
}
