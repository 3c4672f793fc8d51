/* See constants.h. */
#include "constants.h"
#include "arrays/layout.h"
#include "arrays/tree.h"
#include "core/moves.h"
#include "core/ring.h"
#include "core/table.h"
#include "sync/stream.h"

#define CAST_FUNCTION static inline
#include "../backend/casts.cuh"

#define OWN(name) {#name, name}
#define WORD(name, type, field) {name, offsetof(type, field) / sizeof(uint64_t)}

/* clang-format off */
static const Named NUMBERS[] = {
    OWN(POISON), OWN(MAX_WRITERS), {"CELL_BYTES", sizeof(SharedCell)}, OWN(STREAM_WORD),
    OWN(PROMISE), OWN(HOST_WORD),
    OWN(PER_THREAD), OWN(IN_CONTEXT), OWN(IS_IDLE), OWN(IS_BUSY), OWN(IS_CAPTURING),
    OWN(ALIGNMENT), OWN(MAX_NAME_CHARS), OWN(FLOAT32), OWN(BFLOAT16), OWN(FLOAT16),
    OWN(MAX_DEPTH), OWN(MAX_NODES), OWN(MAX_TEXT),
    OWN(SECRET_BYTES), OWN(TABLE_ENTRIES), OWN(TABLE_COLUMNS), OWN(GRANT_ROOM),
    {"TABLE_BYTES", sizeof(SharedTable)},
    OWN(HEADER_BYTES), OWN(HEADER_ROOM), OWN(MAX_SLOTS), OWN(POOL_SLOTS), OWN(HELD), OWN(LEFT),
    {"CONTROL_BYTES", sizeof(RingControl)}, WORD("END", RingControl, end),
    WORD("ABORTED", RingControl, aborted),
    WORD("STARVED", RingControl, starved), {"ROW_BYTES", sizeof(Row)}, WORD("ROW_ARMED", Row, armed),
    WORD("ROW_MAPPED", Row, mapped), WORD("ROW_LEFT_AT", Row, left_at),
    WORD("ROW_RETIRED", Row, retired),
    OWN(ROW_READY), OWN(MOST_ITEMS), OWN(MOST_MEMBERS), OWN(UNIT), OWN(ITEM_HEADER_ROOM),
    OWN(MOST_BACKLOG), OWN(MOST_KEPT), OWN(REPLIES), OWN(OVERFLOW), {0}};
/* clang-format on */

/* Adds `library.maker(name, members)`, and takes over the reference to `members`. */
static int add_class(PyObject *module, const char *library, const char *maker, const char *name,
                     PyObject *members) {
    PyObject *imported = members ? PyImport_ImportModule(library) : NULL;
    PyObject *make = imported ? attribute(imported, maker) : NULL;
    PyObject *args = make ? Py_BuildValue("sO", name, members) : NULL;
    PyObject *kwargs = args ? Py_BuildValue("{ss}", "module", "xipc._native.ext") : NULL;
    PyObject *made = kwargs ? PyObject_Call(make, args, kwargs) : NULL;
    const int result = PyModule_AddObjectRef(module, name, made);
    RELEASE(members, imported, make, args, kwargs, made);
    return result;
}

#define ADD_ENUM(name, ...)                                                                        \
    if (add_class(module, "enum", "IntEnum", name, dict_of((const Named[]){__VA_ARGS__, {0}})) <   \
        0)                                                                                         \
    return -1

static int add_enums(PyObject *module) {
    ADD_ENUM("Cause", OWN(EXPORTER_LOST), OWN(WRITER_LOST), OWN(OWNER_CLOSED));
    ADD_ENUM("TreeForm", OWN(LEAF), OWN(LIST), OWN(TUPLE), OWN(DICT), OWN(ORDERED), OWN(COMPLEX),
             OWN(SCALAR), OWN(DTYPE_OF), OWN(TEXT), OWN(SPECIAL), OWN(OTHER));
    ADD_ENUM("Form", OWN(MESSAGE), OWN(BEGIN), OWN(PART));
    ADD_ENUM("Phase", OWN(OPEN), OWN(CLOSING), OWN(DESERTED));
    ADD_ENUM("State", OWN(UNLISTED), OWN(WAITING), OWN(FILLING), OWN(READY), OWN(TAKEN),
             OWN(DRAINING), OWN(KEPT), OWN(SPENT));
    ADD_ENUM("Fate", OWN(LOST), OWN(UNFINISHED), OWN(REDELIVERED));
    ADD_ENUM("Refusal", OWN(SHUT), OWN(DRAINED), OWN(STALE), OWN(TWICE), OWN(ORPHANED), OWN(OVER));
    return 0;
}

#define AT(type, field) offsetof(type, field), sizeof(((type *)0)->field)

/* Every number on which two processes must agree. Fields that are packed into one word are covered
 * by an example. A test pins a digest of these beside the protocol's number. */
static PyObject *shared_layouts(void) {
    const uint64_t word = UINT64_C(0x0807060504030301);
    int64_t mark_of_a_lease = 0;
    memcpy(&mark_of_a_lease, LEASE_MARK, sizeof LEASE_MARK);
    /* clang-format off */
    const int64_t numbers[] = {
        /* cell.h and header.h */
        POISON, MAX_WRITERS, EXPORTER_LOST, WRITER_LOST, OWNER_CLOSED, sizeof(SharedCell),
        AT(SharedCell, value), AT(SharedCell, verdict), AT(SharedCell, promised),
        AT(SharedCell, tickets), AT(SharedCell, wakes), AT(SharedCell, sleepers),
        AT(SharedCell, rival_wakes), AT(SharedCell, rivals),
       
        AT(SharedCell, reserved), AT(SharedCell, writers),
        ALIGNMENT, sizeof(Head), AT(Head, body), AT(Head, meta),
        /* ring.h */
        HEADER_BYTES, HEADER_ROOM, MAX_SLOTS, POOL_SLOTS, HANDLE_ROOM, HELD, LEFT, MESSAGE, BEGIN,
        MOST_BACKLOG,
        PART, UNLENT, TO_ONE, TO_MANY, UNREAD, HAS, KEEPS, DRAINS, RETURNED, USE(5, 3), ROW_READY,
        sizeof(SlotWords), AT(SlotWords, seq), AT(SlotWords, segment), AT(SlotWords, form),
        AT(SlotWords, lent), AT(SlotWords, time),
        AT(RingControl, end), AT(RingControl, aborted),
        AT(RingControl, generation), AT(RingControl, starved), AT(RingControl, reserved),
        AT(RingControl, order), AT(RingControl, slots), AT(RingControl, handles), AT(Row, ready),
        AT(Row, armed), AT(Row, mapped), AT(Row, left_at), AT(Row, retired),
        AT(Row, reserved), AT(Row, next),
        AT(Row, got), AT(Row, dropped), AT(Row, age), AT(Row, padding), AT(Row, uses),
        /* table.h */
        SECRET_BYTES, TABLE_ENTRIES, TABLE_COLUMNS, ENTRY_BYTES, GRANT_ROOM, MOST_LEASES, EXPORTER,
        ENTRY_CLOSED, ENTRY_OPEN, ENTRY_CLAIMED, GATE(word), TAG(word), CLAIMED_BY(0, 3),
        key_of("0123456789abcdef").index, key_of("0123456789abcdef").tag,
        sizeof(TableEntry), AT(TableEntry, state), AT(TableEntry, name), AT(TableEntry, expires),
        AT(TableEntry, size), AT(TableEntry, once), AT(TableEntry, reserved),
        AT(TableEntry, leases), AT(TableEntry, grant),
        sizeof(SharedTable), AT(SharedTable, magic), AT(SharedTable, used), AT(SharedTable, asleep),
        AT(SharedTable, reserved), AT(SharedTable, epochs), AT(SharedTable, changed),
        AT(SharedTable, padding), AT(SharedTable, entries),
        AT(LeaseId, index), AT(LeaseId, column), AT(LeaseId, mark), AT(LeaseId, tag),
        mark_of_a_lease,
        /* ledger.h */
        LOG_LENGTH, MOST_WRITERS, UNDONE(word), WRITER(word), INDEX(word),
        sizeof(Logged), AT(Logged, change), AT(Logged, before),
        /* queue.h */
        UNIT, ITEM_HEADER_BYTES, ITEM_HEADER_ROOM, MOST_ITEMS, MOST_MEMBERS, queue_headers_at(1000),
        ITEMS, REPLIES, OPEN, CLOSING, DESERTED, PHASE, SPARE, FRESH, DEPTH, IN_HAND, READY_LIST,
        DRAINING_LIST, PUT, PUT_BYTES, DONE, FAILURES, CANCELLED, LOST, UNFINISHED, REDELIVERED,
        ARENAS, RECORDS, PLACED_LIST, WAITING_LIST, USED, ROVER, WINDOW, WINDOW_FOR, WINDOWS,
        ARENA_WORDS, STATUS, START, UNITS, LOWER, HIGHER, BEFORE, AFTER, PRODUCER, NUMBER, ATTEMPT,
        OUTCOME, ASKER, RECORD_WORDS, FREE, UNLISTED, WAITING, FILLING, READY, TAKEN, DRAINING,
        SPENT, NO_REQUEST, ASKED, REPLIED, REFUSED, GIVEN_UP, FAULTED,
        MOST_KEPT, RECORDS_FOR(1000), OVERFLOW, IN_USE, UNHEARD, KEPT_RECORDS, KEPT_UNITS, KEEPER,
        OVERFLOWED, COUNTED, KEPT, ROUND, ROUND_LEFT, TOO_WIDE, TOO_WIDE_OUTSIDE, PLACED_IN,
        SIGNPOSTS, SIGNPOSTS_LENGTH, NUMBERS_PER_SIGNPOST, RECENT_LENGTH, queue_recent_at(1000),
        OF_ARENA(1, 3), OF(5, 3), STATE(word), MARKED(word), HOLDER(word),
        sizeof(Mark), AT(Mark, reached), AT(Mark, wanted), AT(Mark, time),
        AT(ItemHeader, news), AT(ItemHeader, head),
        sizeof(MemberRow), AT(MemberRow, put), AT(MemberRow, got), AT(MemberRow, consumes),
        AT(MemberRow, joined), AT(MemberRow, age),
        AT(MemberRow, left), AT(MemberRow, id), AT(MemberRow, pid), AT(MemberRow, program),
        AT(QueueControl, head), AT(QueueControl, reserved), AT(QueueControl, arrivals),
        AT(QueueControl, room), AT(QueueControl, invited), AT(QueueControl, accepted),
        AT(QueueControl, declined), AT(QueueControl, reported), AT(QueueControl, handed_over),
        AT(QueueControl, rows), AT(QueueControl, answers),
        AT(QueueControl, logs), offsetof(QueueControl, words),
        /* a tree's skeleton */
        LEAF, LIST, TUPLE, DICT, ORDERED, BIG_INT, COMPLEX, SCALAR, DTYPE_OF,
    };
    /* clang-format on */
    return sizes_tuple(numbers, sizeof numbers / sizeof *numbers);
}

int add_constants(PyObject *module) {
    PyObject *numbers = dict_of(NUMBERS), *layouts = numbers ? shared_layouts() : NULL;
    const int failed = !layouts || PyDict_Update(PyModule_GetDict(module), numbers) ||
                       PyModule_AddObjectRef(module, "SHARED_LAYOUTS", layouts) ||
                       add_enums(module) ||
                       add_class(module, "collections", "namedtuple", "LayoutFields",
                                 PyUnicode_FromString(LAYOUT_FIELDS));
    RELEASE(numbers, layouts);
    return -failed;
}
