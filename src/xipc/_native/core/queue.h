/* What the members of a queue share. The pages are a format: see docs/formats.md.
 *
 * Every item has a record, and a second one for its reply. A record says where its bytes lie in an
 * arena, and which member holds it. The records are a ledger, so every move is one whole step:
 *
 *   FREE -> WAITING -> FILLING -> READY -> TAKEN -> DRAINING -> SPENT -> FREE
 *          for room    producer           consumer  its stream   the reply is still about
 *
 * A holder whose stream is busy raises its record's `wanted`, has the stream write that number to
 * `reached`, and makes its move as `marked`. The record is settled when the two agree. Only a
 * settled item is taken, and only settled space is reused. So no stream ever waits for another
 * process, and what a dead one left unfinished is known exactly.
 *
 * Records and members count from 1, and 0 is none. The moves need no Python. */
#ifndef XIPC_QUEUE_H
#define XIPC_QUEUE_H

#include "arrays/message_memory.h"
#include "core/ledger.h"

#define UNIT ALIGNMENT
#define ITEM_HEADER_BYTES (64 * 1024)
#define MOST_AWAITED MOST_WRITERS

enum { ITEMS, REPLIES };          /* the arenas */
enum { OPEN, CLOSING, DESERTED }; /* DESERTED: it is closing, and has no consumer */

/* The ledger's first words. A list is its first and its last record. */
enum {
    PHASE,
    SPARE, /* a stack of free records */
    FRESH, /* how many have ever been used */
    DEPTH,
    IN_HAND,
    READY_LIST = 6,
    DRAINING_LIST = 8,
    PUT = 10, /* these counts are wide */
    PUT_BYTES = 12,
    DONE = 14,
    FAILURES = 16,
    CANCELLED = 18,
    LOST = 20,
    UNFINISHED = 22,
    REDELIVERED = 24,
    ARENAS = 32,
    RECORDS = 64
};

/* An arena's words. Its sizes are in units. */
enum {
    PLACED_LIST,      /* in the order of addresses */
    WAITING_LIST = 2, /* in the order of asking */
    USED = 4,
    ROVER,      /* the record after which the next search starts */
    WINDOW,     /* where the first waiter's space is kept from the others */
    WINDOW_FOR, /* that waiter, once the place has been chosen */
    WINDOWS,    /* how many windows have been chosen */
    ARENA_WORDS = 16
};

/* A record's words. */
enum {
    STATUS, /* holder << 16 | marked << 8 | state */
    START,
    UNITS,
    LOWER, /* its neighbours in PLACED_LIST */
    HIGHER,
    BEFORE, /* and in the list of its state */
    AFTER,
    PRODUCER,
    NUMBER, /* in the order of putting; for a request that is lost, its last worker's pid */
    ATTEMPT,
    OUTCOME,
    ASKER, /* the member that still wants the reply */
    RECORD_WORDS = 16
};

/* UNLISTED waits too, but has no place among the waiters. */
enum { FREE, UNLISTED, WAITING, FILLING, READY, TAKEN, DRAINING, SPENT };
enum { NO_REQUEST, ASKED, REPLIED, REFUSED, GIVEN_UP }; /* outcomes */

#define OF_ARENA(arena, word) (ARENAS + ARENA_WORDS * (uint32_t)(arena) + (word))
#define OF(record, word) (RECORDS + RECORD_WORDS * ((record) - 1) + (word))
#define STATE(status) ((status) & 0xff)
#define MARKED(status) ((status) >> 8 & 1)
#define HOLDER(status) ((status) >> 16 & 0xff)

typedef struct {
    _Atomic uint64_t reached, wanted;
} Mark;

typedef struct {
    _Atomic uint64_t news; /* of a reply: it rises whenever the asker should look */
    Head head;
} ItemHeader;

#define ITEM_HEADER_ROOM (ITEM_HEADER_BYTES - offsetof(ItemHeader, head) - sizeof(Head))

/* Each member writes its own, for `stats` alone. */
typedef struct {
    _Atomic uint64_t put, got, consumes, left, id, pid;
    char program[80];
} MemberRow;

typedef struct {
    _Atomic uint64_t head;
    char reserved[504];
    SharedCell arrivals, room; /* a promise counts the news, for consumers and for producers */
    char more_reserved[2560];
    MemberRow rows[MOST_WRITERS];
    SharedCell answers[MOST_WRITERS]; /* where each member's askers sleep */
    Logged logs[MOST_WRITERS][LOG_LENGTH];
    _Atomic uint64_t words[]; /* and after those, at a multiple of their size, the headers */
} QueueControl;

typedef struct {
    Ledger ledger; /* its writer is this member */
    QueueControl *control;
    char *headers;
    Mark *marks;
    uint32_t items, capacity[2];
} Queue;

#define QUEUE(step) ((const Queue *)(step)->ledger)

/* What a move is given, and what it finds. */
typedef struct Move {
    int (*make)(Step *, struct Move *);
    uint32_t record, units, member, pid, retries, overdue;
    uint64_t nbytes;
    char marked, asks, failed, peeks;
    char insists; /* wants room even for an unwanted reply, as the user is to fill it */
    struct {
        uint32_t record, start, units, attempt, outcome;
        uint32_t idle_window; /* the first waiter has room, and has not come for it */
        uint32_t asker, asked, awaited;
        char for_consumers, for_producers; /* who is to be woken, beside `asker` */
    } found;
    struct {
        uint32_t record;
        uint64_t value;
    } awaited[MOST_AWAITED]; /* marks that it has to wait for */
} Move;

/* arena.c */

int arena_of(Step *step, uint32_t record);
uint32_t linked_at(Step *step, uint32_t index); /* a record that exists, or 0 */
/* `links` is LOWER or BEFORE, and `after` is 0 for the front. */
void list_insert(Step *step, uint32_t list, int links, uint32_t after, uint32_t record);
void list_append(Step *step, uint32_t list, uint32_t record);
void list_remove(Step *step, uint32_t list, int links, uint32_t record);
void set_status(Step *step, uint32_t record, uint32_t state, uint32_t holder, int marked);
int find_room(Step *step, Move *move, uint32_t record);
void stop_waiting(Step *step, uint32_t record);
void give_up_room(Step *step, uint32_t record);

/* moves.c. Each returns one of these. Those from SHUT on are also in queue/board.py. */

enum { MADE, NOT_YET, NO_RECORD, UNWANTED, SHUT, DRAINED, STALE, TWICE, ORPHANED, OVER };

int make_move(const Queue *queue, Move *move); /* or BROKEN. It wakes those whom that concerns. */
void spread_news(SharedCell *cell);
void wake_asker(const Queue *queue, uint32_t asker, uint32_t item);
ItemHeader *item_header(const Queue *queue, uint32_t record);
int claim_record(Step *, Move *), place_record(Step *, Move *), sweep_drained(Step *, Move *),
    publish_record(Step *, Move *), take_item(Step *, Move *), put_back_record(Step *, Move *),
    release_record(Step *, Move *), collect_reply(Step *, Move *), cancel_request(Step *, Move *),
    dismiss_item(Step *, Move *);

/* board.c and entry.c */

typedef struct Entry Entry;

/* One member's view of the queue. */
typedef struct {
    PyObject_HEAD
    Queue queue;
    PyObject *kept, *retirer;
    uint64_t marks_ptr; /* for streams */
    Entry *entries;     /* borrowed */
    unsigned born, holding;
    char closed, lasting; /* `lasting`: the arenas outlive the owner */
    struct {
        uint32_t window;
        double since;
    } idle[2];
    LastBody last;
} Board;

/* A record, for as long as this process holds it or awaits its reply. */
struct Entry {
    PyObject_HEAD
    Entry *next, **link;
    Board *board;
    Entry *parent; /* a reply's request, while the reply is being made */
    Entry *child;  /* borrowed: a request's latest reply */
    Stream *stream;
    PyObject *others; /* a list of more streams that have work on its bytes */
    enum { ENDED, IS_NEW, WAITS, FILLS, HOLDS, ASKS } role;
    uint32_t record, units, attempt;
    uint64_t start, nbytes;
    char is_request, replied;
    char delivered, seen; /* the user's object has been made, and the user has touched it */
};

int board_check(Board *board);
int board_move(Board *board, Move *move); /* raises for the results from SHUT on */
int board_check_owner(Board *board, int would_wait);
/* The arguments of a Watch for `word` of that cell passing `seen`, and for each awaited mark. */
PyObject *board_blockers(Board *board, SharedCell *cell, _Atomic uint64_t *word, uint64_t seen,
                         const Move *move);
PyObject *board_place(Board *board, Entry *entry, int insists);
Entry *entry_new(Board *board, Stream *stream);
void entry_assume(Entry *entry, int role, const Move *move);

#endif
