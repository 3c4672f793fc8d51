/* See pages.h. */
#include "queue/pages.h"
#include "arrays/layout.h"
#include "queue/board.h"

#define MOST_FIELDS 20

/* A struct sequence of those numbers. The first call makes `*type` from their names. */
static PyObject *named_tuple(PyTypeObject **type, const char *name, const Named *numbers) {
    PyStructSequence_Field fields[MOST_FIELDS + 1] = {0};
    int count = 0;
    for (; numbers[count].name; count++) fields[count].name = numbers[count].name;
    if (!*type)
        *type = PyStructSequence_NewType(&(PyStructSequence_Desc){name, NULL, fields, count});
    PyObject *made = *type ? PyStructSequence_New(*type) : NULL;
    for (int i = 0; made && i < count; i++) {
        PyObject *value = PyLong_FromUnsignedLongLong(numbers[i].value);
        if (value) PyStructSequence_SetItem(made, i, value);
        else Py_CLEAR(made);
    }
    return made;
}

typedef struct {
    Move move;
    uint32_t words[SIGNPOSTS];
} Reading;

static int read_totals(Step *step, Move *move) {
    for (uint32_t i = 0; i < SIGNPOSTS; i++) ((Reading *)move)->words[i] = ledger_get(step, i);
    return MADE;
}

static int sweep(Board *self) {
    Move sweeping = {.make = sweep_drained};
    int result = self->born == forks ? NOT_YET : board_check(self);
    while (result == NOT_YET) result = board_move(self, &sweeping);
    return result;
}

#define WIDE(index) ((uint64_t)words[(index) + 1] << 32 | words[index])
#define USED_OF(arena)                                                                             \
    ((uint64_t)words[OF_ARENA(arena, USED)] + words[OF_ARENA(arena + OVERFLOW, USED)])

/* The ledger's counts, as they were at one moment. */
PyObject *board_counts(PyObject *board, PyObject *unused) {
    static PyTypeObject *type;
    Reading reading = {.move = {.make = read_totals}};
    if (sweep((Board *)board) < 0 || board_move((Board *)board, &reading.move) < 0) return NULL;
    const uint32_t *words = reading.words;
    const Named counts[] = {{"phase", words[PHASE]},
                            {"depth", words[DEPTH]},
                            {"held", words[IN_HAND]},
                            {"in_use", words[IN_USE]},
                            {"records", words[FRESH]},
                            {"put", WIDE(PUT)},
                            {"nbytes", WIDE(PUT_BYTES)},
                            {"done", WIDE(DONE)},
                            {"failed", WIDE(FAILURES)},
                            {"cancelled", WIDE(CANCELLED)},
                            {"lost", WIDE(LOST)},
                            {"unfinished", WIDE(UNFINISHED)},
                            {"redelivered", WIDE(REDELIVERED)},
                            {"unheard", WIDE(UNHEARD)},
                            {"item_units", USED_OF(ITEMS)},
                            {"reply_units", USED_OF(REPLIES)},
                            {0}};
    return named_tuple(&type, IN_EXT("Counts"), counts);
}

static int is_settled(const Queue *queue, uint32_t record, uint32_t status) {
    const Mark *mark = &queue->marks[record - 1];
    return !MARKED(status) || atomic_load(&mark->reached) >= atomic_load(&mark->wanted);
}

static uint32_t age_of(const Queue *queue, uint32_t item) {
    return queue_peek(queue, PUT) - queue_peek(queue, OF(item, NUMBER));
}

static int append_new(PyObject *list, PyObject *made) {
    const int result = made ? PyList_Append(list, made) : -1;
    Py_XDECREF(made);
    return result;
}

static uint32_t last_item(const Queue *queue) {
    const uint32_t fresh = queue_peek(queue, FRESH);
    return fresh < queue->items ? fresh : queue->items;
}

static int append_record(PyObject *list, const Queue *queue, uint32_t item, uint32_t record) {
    static PyTypeObject *type;
    const uint32_t status = queue_peek(queue, OF(record, STATUS));
    if (STATE(status) == FREE) return 0;
    const Named fields[] = {{"item", item},
                            {"is_reply", record != item},
                            {"state", STATE(status)},
                            {"holder", HOLDER(status)},
                            {"settled", is_settled(queue, record, status)},
                            {"asker", queue_peek(queue, OF(item, ASKER)) % MOST_WRITERS},
                            {"keeper", queue_peek(queue, OF(record, KEEPER)) % MOST_WRITERS},
                            {"counted", queue_peek(queue, OF(item, COUNTED)) != 0},
                            {"units", queue_peek(queue, OF(record, UNITS))},
                            {"age", age_of(queue, item)},
                            {0}};
    return append_new(list, named_tuple(&type, IN_EXT("Record"), fields));
}

static int concerns(const Queue *queue, uint32_t item, uint32_t member) {
    for (uint32_t record = item; record <= item + queue->items; record += queue->items)
        if (HOLDER(queue_peek(queue, OF(record, STATUS))) == member ||
            queue_peek(queue, OF(record, KEEPER)) == member)
            return 1;
    return queue_peek(queue, OF(item, ASKER)) == member;
}

/* Each record in use; or one item's; or those of the items in which a member has a part. Other
 * members may change them during the reading, as for the next two. */
PyObject *board_records(PyObject *board, PyObject *args) {
    const Queue *queue = &((Board *)board)->queue;
    uint32_t only = 0, member = 0;
    if (!PyArg_ParseTuple(args, "|II", &only, &member)) return NULL;
    const uint32_t last = only ? only : last_item(queue);
    PyObject *list = sweep((Board *)board) < 0 ? NULL : PyList_New(0);
    for (uint32_t item = only ? only : 1; list && item <= queue->items && item <= last; item++)
        if ((!member || concerns(queue, item, member)) &&
            (append_record(list, queue, item, item) ||
             append_record(list, queue, item, item + queue->items)))
            Py_CLEAR(list);
    return list;
}

/* Records that are alike: they agree in the bytes of `kind`. */
typedef struct {
    uint64_t kind, count, units;
} Group;

static uint64_t kind_of(const Queue *queue, uint32_t item, uint32_t record) {
    const uint64_t status = queue_peek(queue, OF(record, STATUS));
    if (STATE(status) == FREE) return 0;
    const uint64_t asker = queue_peek(queue, OF(item, ASKER)) % MOST_WRITERS,
                   settled = (uint64_t)is_settled(queue, record, (uint32_t)status),
                   was_taken = record == item && queue_peek(queue, OF(item, ATTEMPT));
    return STATE(status) | HOLDER(status) << 8 | asker << 16 | settled << 24 | was_taken << 32 |
           (uint64_t)(record != item) << 40;
}

static int by_kind(const void *one, const void *other) {
    const uint64_t a = ((const Group *)one)->kind, b = ((const Group *)other)->kind;
    return (a > b) - (a < b);
}

/* Adds `more` to the last of `count` groups, or after it. Returns the new count. */
static size_t add_to_groups(Group *groups, size_t count, Group more) {
    if (!count || groups[count - 1].kind != more.kind) groups[count++] = more;
    else {
        groups[count - 1].count += more.count;
        groups[count - 1].units += more.units;
    }
    return count;
}

static int append_group(PyObject *list, Group group) {
    static PyTypeObject *type;
    const Named fields[] = {{"state", group.kind & 0xff},
                            {"holder", group.kind >> 8 & 0xff},
                            {"asker", group.kind >> 16 & 0xff},
                            {"settled", group.kind >> 24 & 1},
                            {"was_taken", group.kind >> 32 & 1},
                            {"is_reply", group.kind >> 40},
                            {"records", group.count},
                            {"units", group.units},
                            {0}};
    return append_new(list, named_tuple(&type, IN_EXT("Group"), fields));
}

/* The records in use, as one entry for all that are alike. */
PyObject *board_groups(PyObject *board, PyObject *unused) {
    const Queue *queue = &((Board *)board)->queue;
    if (sweep((Board *)board) < 0) return NULL;
    const uint32_t last = last_item(queue);
    Group *groups = PyMem_Malloc(2 * last * sizeof(Group));
    if (!groups) return PyErr_NoMemory();
    size_t runs = 0, count = 0;
    for (uint32_t base = 0; base <= queue->items; base += queue->items)
        for (uint32_t item = 1; item <= last; item++) {
            const uint64_t kind = kind_of(queue, item, base + item);
            if (kind)
                runs = add_to_groups(groups, runs,
                                     (Group){kind, 1, queue_peek(queue, OF(base + item, UNITS))});
        }
    qsort(groups, runs, sizeof(Group), by_kind);
    for (size_t i = 0; i < runs; i++) count = add_to_groups(groups, count, groups[i]);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++)
        if (append_group(list, groups[i]) < 0) Py_CLEAR(list);
    PyMem_Free(groups);
    return list;
}

/* (newest, producer) counts the items that wait and are no requests, if they have been taken before
 * or are among so many of the newest. A `producer` of 0 is any. */
PyObject *board_untaken(PyObject *board, PyObject *args) {
    const Queue *queue = &((Board *)board)->queue;
    uint64_t newest;
    uint32_t producer, count = 0;
    if (!PyArg_ParseTuple(args, "O&I", as_u64, &newest, &producer)) return NULL;
    for (uint32_t item = last_item(queue); item; item--)
        count += STATE(queue_peek(queue, OF(item, STATUS))) == READY &&
                 queue_peek(queue, OF(item, OUTCOME)) == NO_REQUEST &&
                 (!producer || queue_peek(queue, OF(item, PRODUCER)) == producer) &&
                 (queue_peek(queue, OF(item, ATTEMPT)) || age_of(queue, item) <= newest);
    return PyLong_FromUnsignedLong(count);
}

/* The rest take the address of the control pages, whose size Python has checked. */

static PyObject *py_member_row(PyObject *module, PyObject *args) {
    QueueControl *control;
    unsigned char number;
    if (!PyArg_ParseTuple(args, "O&b", as_address, &control, &number)) return NULL;
    const MemberRow *row = &control->rows[number];
    const Named fields[] = {{"put", row->put},           {"got", row->got},
                            {"consumes", row->consumes}, {"joined", row->joined},
                            {"left", row->left},         {"id", row->id},
                            {"pid", row->pid},           {0}};
    return Py_BuildValue("Ndy#", dict_of(fields), (double)row->age, row->program,
                         (Py_ssize_t)sizeof row->program);
}

static PyObject *py_member_numbers(PyObject *module, PyObject *address) {
    QueueControl *control;
    int64_t numbers[MOST_MEMBERS], count = 0;
    if (!as_address(address, &control)) return NULL;
    for (int number = 1; number <= MOST_MEMBERS; number++)
        if (atomic_load(&control->rows[number].id)) numbers[count++] = number;
    return sizes_tuple(numbers, count);
}

static PyObject *py_enter_member(PyObject *module, PyObject *args) {
    QueueControl *control;
    unsigned char number;
    uint64_t id, pid;
    const char *program;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O&bO&O&y#", as_address, &control, &number, as_u64, &id, as_u64,
                          &pid, &program, &size))
        return NULL;
    MemberRow *row = memset(&control->rows[number], 0, sizeof *row);
    memcpy(row->program, program,
           (size_t)size < sizeof row->program ? (size_t)size : sizeof row->program);
    atomic_store(&row->pid, pid);
    atomic_store(&row->id, id);
    Py_RETURN_NONE;
}

/* The addresses of the queue's cells, and of one member's. */
static PyObject *py_queue_cells(PyObject *module, PyObject *args) {
    static PyTypeObject *type;
    QueueControl *control;
    unsigned char member = 0;
    if (!PyArg_ParseTuple(args, "O&|b", as_address, &control, &member)) return NULL;
    const Named cells[] = {{"arrivals", (uintptr_t)&control->arrivals},
                           {"room", (uintptr_t)&control->room},
                           {"invited", (uintptr_t)&control->invited},
                           {"accepted", (uintptr_t)&control->accepted},
                           {"declined", (uintptr_t)&control->declined},
                           {"reported", (uintptr_t)&control->reported},
                           {"handed_over", (uintptr_t)&control->handed_over},
                           {"answers", (uintptr_t)&control->answers[member]},
                           {0}};
    return named_tuple(&type, IN_EXT("QueueCells"), cells);
}

/* The bytes of the control pages, and of the marks. */
static PyObject *py_queue_bytes(PyObject *module, PyObject *max_items) {
    uint32_t items;
    if (!as_item_count(max_items, &items)) return NULL;
    items = RECORDS_FOR(items);
    return Py_BuildValue("nn", queue_recent_at(items) + MOST_WRITERS * sizeof(Recent),
                         2 * items * sizeof(Mark));
}

PyMethodDef queue_functions[] = {
    {"member_row", py_member_row, METH_VARARGS, NULL},
    {"member_numbers", py_member_numbers, METH_O, NULL},
    {"enter_member", py_enter_member, METH_VARARGS, NULL},
    {"queue_cells", py_queue_cells, METH_VARARGS, NULL},
    {"queue_bytes", py_queue_bytes, METH_O, NULL},
    {0},
};
