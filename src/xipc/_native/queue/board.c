/* See board.h. */
#include "queue/board.h"
#include "sync/cell.h"

int as_item_count(PyObject *object, void *out) {
    uint64_t items;
    if (!as_u64(object, &items)) return 0;
    *(uint32_t *)out = (uint32_t)items;
    if (items && items <= MOST_ITEMS) return 1;
    PyErr_Format(PyExc_ValueError, "a queue has 1 to %d items", MOST_ITEMS);
    return 0;
}

int board_check(Board *self) {
    if (self->born != forks) return raise_made(PyObject_CallNoArgs(linked.inherited));
    return self->closed ? RAISE(self, "closed_error", "") : 0;
}

int board_orphaned(const Board *self) {
    return atomic_load(&self->queue.control->arrivals.verdict) != 0;
}

int board_move(Board *self, Move *move) {
    const int result = make_move(&self->queue, move);
    if (result == BROKEN) return MALFORMED("a queue's records are damaged");
    return result < SHUT ? result : RAISE(self, "refusal", "i", result);
}

/* Raises if the owner has gone, unless it closed cleanly, the arenas outlive it, and the caller
 * need not wait. */
int board_check_owner(Board *self, int would_wait) {
    if (!board_orphaned(self) ||
        (!would_wait && self->lasting && queue_peek(&self->queue, PHASE) != OPEN))
        return 0;
    return RAISE(self, "refusal", "i", ORPHANED);
}

static int add_blocker(PyObject *list, Board *self, SharedCell *shared, _Atomic uint64_t *word,
                       uint64_t value, int written_by) {
    PyObject *cell = cell_object(self->kept, shared, word);
    PyObject *triple = cell ? Py_BuildValue("NKi", cell, value, written_by) : NULL;
    const int result = triple ? PyList_Append(list, triple) : -1;
    Py_XDECREF(triple);
    return result;
}

PyObject *board_blockers(Board *self, SharedCell *cell, _Atomic uint64_t *word, uint64_t seen,
                         const Move *move) {
    PyObject *list = board_check_owner(self, 1) < 0 ? NULL : PyList_New(0);
    int result =
        list ? add_blocker(list, self, cell, word, seen + (seen < UINT64_MAX), HOST_WORD) : -1;
    for (uint32_t i = 0; !result && i < move->found.awaited; i++)
        result =
            add_blocker(list, self, cell, &self->queue.marks[move->awaited[i].record - 1].reached,
                        move->awaited[i].value, STREAM_WORD);
    if (result) Py_CLEAR(list);
    return list;
}
