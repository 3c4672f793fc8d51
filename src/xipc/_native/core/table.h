/* The export table: shared pages in which importers take and end leases without the exporter.
 *
 * Each importing process is given a column, and counts its leases on an entry in its own byte
 * there.
 *
 *   To claim:   add 1 to the byte, then read `state`. For a `once` export, swap OPEN for CLAIMED.
 *   To revoke:  close `state`, then read the bytes.
 *
 * So the importer finds the entry closed, or the exporter finds the lease: never neither. `state`
 * carries a tag made from the export's secret, so a stale handle cannot claim an entry's next
 * export. The exporter rewrites an entry only when it is closed and every byte is 0.
 *
 * An importer that changes an entry then sets its bit in `changed`, and wakes the exporter if that
 * sleeps. A death can fall between any two of these steps. The exporter learns of it through the
 * socket, and `table_clear_column` then undoes all that the column held. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define SECRET_BYTES 16
#define TABLE_ENTRIES 4096
#define TABLE_COLUMNS 64
#define ENTRY_BYTES 4096
#define MOST_LEASES 255 /* of one process on one entry; the rest go by the socket */
#define EXPORTER 255    /* the claimant, for a lease that the exporter grants over the socket */

/* `state` is tag << 10 | claimant << 2 | gate. */
enum { ENTRY_CLOSED, ENTRY_OPEN, ENTRY_CLAIMED };
#define GATE(state) ((state) & 3)
#define TAG(state) ((state) & ~UINT64_C(1023))
#define CLAIMED_BY(tag, claimant) ((tag) | (uint64_t)(claimant) << 2 | ENTRY_CLAIMED)

typedef struct {
    _Atomic uint64_t state;
    _Atomic uint64_t name;    /* a digest of the export's name, or 0 */
    _Atomic uint64_t expires; /* nanoseconds of CLOCK_MONOTONIC, or 0 */
    _Atomic uint32_t size, once;
    _Atomic uint64_t imports; /* how many claims have been committed */
    uint8_t reserved[24];
    _Atomic uint8_t leases[TABLE_COLUMNS];
    char grant[ENTRY_BYTES - 128];
} TableEntry;

typedef struct {
    char magic[8];
    _Atomic uint32_t used;   /* no entry from here on has been used */
    _Atomic uint32_t asleep; /* the futex */
    uint8_t reserved[48];
    _Atomic uint32_t epochs[TABLE_COLUMNS]; /* raised when a column is cleared */
    _Atomic uint64_t changed[TABLE_ENTRIES / 64];
    uint8_t padding[ENTRY_BYTES - 64 - 4 * TABLE_COLUMNS - TABLE_ENTRIES / 8];
    TableEntry entries[TABLE_ENTRIES];
} SharedTable;

_Static_assert(sizeof(TableEntry) == ENTRY_BYTES &&
                   sizeof(SharedTable) == (1 + TABLE_ENTRIES) * ENTRY_BYTES,
               "the table's layout is fixed");

#define GRANT_ROOM sizeof(((TableEntry *)0)->grant)

/* The table as one process has it. */
typedef struct {
    SharedTable *shared;
    /* An importer's. The exporter's `column` is -1. */
    int column, socket;
    uint32_t epoch;
    /* The exporter's */
    uint64_t columns; /* a bit for each one that is given out */
    _Atomic uint32_t used, collections, stopped;
} Table;

/* What a secret says of its export. The table holds no secret. */
typedef struct {
    unsigned index; /* unchecked */
    uint64_t tag;
} EntryKey;

typedef struct {
    const Table *table;
    EntryKey key;
    _Atomic int holding;  /* it is counted in its column */
    _Atomic int claiming; /* it has a `once` export, and can still give that back */
} Claim;

/* What another process quotes, to borrow from a claim. */
typedef struct {
    uint16_t index;
    uint8_t column, mark[5];
    uint64_t tag;
} LeaseId;

#define LEASE_MARK "table"

EntryKey key_of(const char secret[SECRET_BYTES]);

/* The importer's steps. */
int table_offers(const Table *table, EntryKey key);
int table_find(const Table *table, uint64_t name, EntryKey *key);
int claim_take(Claim *claim);    /* the grant's size; or -1, and the claim must still be released */
void claim_commit(Claim *claim); /* the import has succeeded */
void claim_release(Claim *claim);

/* The exporter's. Its keys' indexes must be in range. */
void table_open_entry(Table *table, EntryKey key, const char *grant, size_t size, int once,
                      uint64_t name, double expires);
void table_close_entry(const Table *table, EntryKey key);
/* Claims a `once` export for a lease that goes over the socket, or gives it back. */
int table_reserve(const Table *table, EntryKey key, int reserving);
int table_is_closed(const Table *table, EntryKey key); /* read the leases only after this */
unsigned table_leases(const Table *table, unsigned index, uint64_t columns);
int table_column_has_leases(const Table *table, int column);
uint32_t table_open_column(Table *table, int column); /* its epoch */
void table_clear_column(Table *table, int column);
void table_await_changes(Table *table);
void table_stop(Table *table);
