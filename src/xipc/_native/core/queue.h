/* What the members of a queue share.
 *
 * Every item has a record, and a second one for its reply. A record says where its bytes lie in an
 * arena, and which member holds it. The records are a ledger, so every move is one whole step:
 *
 *   FREE -> WAITING -> FILLING -> READY -> TAKEN -> DRAINING -> KEPT  ->  SPENT -> FREE
 *          for room    producer           consumer  its stream  arrays    its reply is in use
 *
 * A holder whose stream is busy raises its record's `wanted`, has the stream write that number to
 * `reached`, and sets `marked` in its move. The record is settled when the two agree. Only a
 * settled item is taken, and only settled space is reused. So no stream ever waits for another
 * process, and what a dead one left unfinished is known exactly.
 *
 * A member whose arrays outlast an item is the record's KEEPER. The item goes on without them, to
 * its end or to another consumer, but its room stays KEPT until they have gone. What is kept takes
 * nothing from the producers: there are spare records, and each arena has an overflow.
 *
 * Records and members count from 1, and 0 is none. */
#pragma once

#include "core/cell.h"
#include "core/header.h"
#include "core/ledger.h"

#define UNIT ALIGNMENT
#define ITEM_HEADER_BYTES (64 * 1024)
#define MOST_ITEMS 16384
#define MOST_KEPT 64 /* with so many records KEPT, no more is lent in place */
/* Every item that is in hand at that point may yet be kept too. */
#define RECORDS_FOR(max_items) (2 * (max_items) + MOST_KEPT)
#define MOST_MEMBERS (MOST_WRITERS - 1)
#define MOST_AWAITED MOST_WRITERS
#define SIGNPOSTS_LENGTH 128
#define NUMBERS_PER_SIGNPOST (MOST_ITEMS / SIGNPOSTS_LENGTH)
#define RECENT_LENGTH 1024

enum { ITEMS, REPLIES, OVERFLOW }; /* the arenas; add OVERFLOW to one for its overflow */
enum { OPEN, CLOSING, DESERTED };  /* DESERTED: it is closing, and has no consumer */

/* The ledger's first words. A list is its first and its last record. */
enum {
    PHASE,
    SPARE, /* a stack of free records */
    FRESH, /* how many have ever been used */
    DEPTH,
    IN_HAND,
    IN_USE, /* the items that count towards `max_items` */
    READY_LIST = 6,
    DRAINING_LIST = 8,
    PUT = 10, /* the counts from here on take two words */
    PUT_BYTES = 12,
    DONE = 14,
    FAILURES = 16,
    CANCELLED = 18,
    LOST = 20,
    UNFINISHED = 22,
    REDELIVERED = 24,
    UNHEARD = 26, /* those of LOST that were no requests, so that nobody has been told */
    KEPT_RECORDS = 28,
    ARENAS = 32,
    SIGNPOSTS = 96, /* for each range of numbers, the item that last returned to READY_LIST */
    RECORDS = SIGNPOSTS + SIGNPOSTS_LENGTH
};

/* An arena's words. Its sizes are in units. An overflow has no waiters, and nothing is kept there.
 */
enum {
    PLACED_LIST,      /* in the order of addresses */
    WAITING_LIST = 2, /* in the order of asking */
    USED = 4,
    ROVER,      /* the record after which the next search starts */
    WINDOW,     /* where the first waiter's space is kept from the others */
    WINDOW_FOR, /* that waiter, once the place has been chosen */
    WINDOWS,    /* how many windows have been chosen */
    KEPT_UNITS,
    ROUND,      /* rises with each window, and whenever ROUND_LEFT runs out */
    ROUND_LEFT, /* how much more may overtake the first waiter before its window is reviewed */
    TOO_WIDE,   /* no gap is as wide as this; 0 if that is not known */
    TOO_WIDE_OUTSIDE, /* the same, outside the window */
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
    KEEPER,
    OVERFLOWED, /* it lies in its arena's overflow */
    COUNTED,    /* in IN_USE */
    PLACED_IN,  /* its arena's ROUND at that time */
    RECORD_WORDS = 16
};

/* A record's states. An UNLISTED one waits for room too, but is not in WAITING_LIST. */
enum { FREE, UNLISTED, WAITING, FILLING, READY, TAKEN, DRAINING, KEPT, SPENT };
enum { NO_REQUEST, ASKED, REPLIED, REFUSED, GIVEN_UP, FAULTED }; /* a record's OUTCOME */

#define OF_ARENA(arena, word) (ARENAS + ARENA_WORDS * (uint32_t)(arena) + (word))
#define OF(record, word) (RECORDS + RECORD_WORDS * ((record) - 1) + (word))
#define STATE(status) ((status) & 0xff)
#define MARKED(status) ((status) >> 8 & 1)
#define HOLDER(status) ((status) >> 16 & 0xff)

typedef struct {
    _Atomic uint64_t reached, wanted;
    _Atomic double time; /* when it was put, for `stats` alone */
} Mark;

typedef struct {
    /* In a reply's header, it rises whenever the asker should look again. In an item's, it is 1
     * from when whoever waits for room for the item or its reply is woken, until that one looks. */
    _Atomic uint64_t news;
    Head head;
} ItemHeader;

#define ITEM_HEADER_ROOM (ITEM_HEADER_BYTES - offsetof(ItemHeader, head) - sizeof(Head))

/* Each member writes its own, for `stats` alone. */
typedef struct {
    _Atomic uint64_t put, got, consumes, joined, left;
    _Atomic uint64_t id, pid; /* `id` is 0 while the number is free */
    _Atomic double age;       /* of the last item that it got, at that moment */
    char program[128];
} MemberRow;

/* The items about which one member's askers were last woken, so that its event loops need not look
 * at every request. Each is `news << 16 | item`, and `news` counts as its `answers` promise does.
 */
typedef _Atomic uint64_t Recent[RECENT_LENGTH];

typedef struct {
    _Atomic uint64_t head;
    char reserved[504];
    SharedCell arrivals, room;    /* their promises are awaited for an item, and for a record */
    SharedCell invited, accepted; /* how many pickles of the queue were made, and loaded */
    SharedCell declined, reported, handed_over; /* see queue/losses.py */
    MemberRow rows[MOST_WRITERS];
    SharedCell answers[MOST_WRITERS]; /* where each member awaits replies, and room */
    Logged logs[MOST_WRITERS][LOG_LENGTH];
    _Atomic uint64_t words[]; /* then the headers, at a multiple of their size; then each Recent */
} QueueControl;

typedef struct {
    Ledger ledger; /* its writer is this member */
    QueueControl *control;
    char *headers;
    Recent *recent;
    Mark *marks;
    uint32_t max_items, items, capacity[2]; /* `items`: how many have records */
} Queue;

#define QUEUE(step) ((const Queue *)(step)->ledger)

/* What a move is given, and what it finds. */
typedef struct Move {
    int (*make)(Step *, struct Move *);
    uint32_t record, units, phase, member, pid, retries, overdue, holdout;
    uint64_t nbytes;
    char marked, asks, failed, peeks;
    char impatient; /* in a closed queue, does not wait for taken items to come back */
    char insists;   /* wants room even for an unwanted reply, as the user is to fill it */
    char overflows; /* the mover has mapped the overflow */
    char intrudes;  /* on the window, if `holdout` is still there */
    struct {
        uint32_t record, start, units, attempt, outcome;
        uint32_t idle_window;     /* the first waiter has room, and has not come for it */
        uint32_t window, holdout; /* a record that a user holds in that window */
        uint32_t asker, asked, awaited;
        char overflowed, lendable; /* `lendable`: the queue can spare its room, if that is kept */
        char crowded;              /* kept arrays are in the way; 2 if nothing else is */
        char for_consumers, for_producers; /* who is to be woken, beside `asker` */
    } found;
    struct {
        uint32_t record;
        uint64_t value;
    } awaited[MOST_AWAITED]; /* marks that it has to wait for */
} Move;

size_t queue_headers_at(uint32_t items); /* from the start of the control pages */
size_t queue_recent_at(uint32_t items);
void queue_open(Queue *queue, uint32_t member); /* given its `control` and `max_items` */
uint32_t queue_peek(const Queue *queue,
                    uint32_t index);                   /* a word of the ledger, outside any step */
uint32_t item_of(const Queue *queue, uint32_t record); /* itself, or the request that it answers */
ItemHeader *item_header(const Queue *queue, uint32_t record);
uint64_t want_next_mark(Mark *mark);                    /* the number for a stream to write */
void spread_news(const Queue *queue, SharedCell *cell); /* of one item, or one record */
_Atomic uint64_t *news_of_room(const Queue *queue, uint32_t record);
void wake_waiters(const Queue *queue, int arena); /* enough of them to use any room that there is */
void wake_asker(const Queue *queue, uint32_t asker, uint32_t item);
/* The item of this member's `news`; 0 if later ones have overwritten it. */
uint32_t recent_item(const Queue *queue, uint64_t news);
int has_outcome(const Queue *queue, uint32_t item); /* whether a request has ended, or must fail */
/* Wakes consumers, producers, and all askers of `member`. With 0 it wakes instead those whose
 * requests have an outcome: a process that died or stopped just after a move woke nobody. */
void wake_all(const Queue *queue, uint32_t member);
