/* See table.h. */
#define _GNU_SOURCE /* for POLLRDHUP */
#include "core/table.h"
#include "core/clock.h"

#include <poll.h>
#include <string.h>

#define BATCH_TIME 1e-3
#define MIX UINT64_C(0x9e3779b97f4a7c15)

/* The first two bytes of a secret are its entry's index. */
EntryKey key_of(const char secret[SECRET_BYTES]) {
    uint64_t halves[2];
    memcpy(halves, secret, sizeof halves);
    return (EntryKey){halves[0] & 0xffff, TAG((halves[0] * MIX ^ halves[1]) * MIX)};
}

static int swap_state(TableEntry *entry, uint64_t from, uint64_t to) {
    return atomic_compare_exchange_strong(&entry->state, &from, to);
}

static void wake_exporter(SharedTable *shared) {
    if (atomic_load(&shared->asleep) && atomic_exchange(&shared->asleep, 0))
        futex_wake(&shared->asleep);
}

static void report_change(SharedTable *shared, unsigned index) {
    atomic_fetch_or(&shared->changed[index / 64], UINT64_C(1) << index % 64);
    wake_exporter(shared);
}

/* The importer's side. */

static int count_lease(_Atomic uint8_t *leases, int change) {
    uint8_t seen = atomic_load(leases);
    do {
        if (seen == (change > 0 ? MOST_LEASES : 0)) return 0;
    } while (!atomic_compare_exchange_weak(leases, &seen, (uint8_t)(seen + change)));
    return 1;
}

/* A column that was cleared may be another process's by now. */
static int has_column(const Table *table) {
    return atomic_load(&table->shared->epochs[table->column]) == table->epoch;
}

static int exporter_is_there(const Table *table) {
    struct pollfd check = {table->socket, POLLRDHUP, 0};
    return poll(&check, 1, 0) == 0;
}

int table_offers(const Table *table, EntryKey key) {
    return key.index < TABLE_ENTRIES && table->column >= 0 &&
           atomic_load(&table->shared->entries[key.index].state) == (key.tag | ENTRY_OPEN) &&
           has_column(table);
}

int table_find(const Table *table, uint64_t name, EntryKey *key) {
    SharedTable *shared = table->shared;
    const unsigned used = atomic_load(&shared->used);
    for (unsigned index = 0; index < used && index < TABLE_ENTRIES; index++) {
        /* The state is read first, so that a claim by its tag fails if the name is a later one. */
        const uint64_t state = atomic_load(&shared->entries[index].state);
        *key = (EntryKey){index, TAG(state)};
        if (GATE(state) == ENTRY_OPEN && atomic_load(&shared->entries[index].name) == name)
            return 1;
    }
    return 0;
}

int claim_take(Claim *self) {
    const Table *table = self->table;
    const uint64_t tag = self->key.tag;
    TableEntry *entry = &table->shared->entries[self->key.index];
    int won = self->holding = count_lease(&entry->leases[table->column], 1);
    if (won && atomic_load(&entry->once))
        won = self->claiming = swap_state(entry, tag | ENTRY_OPEN, CLAIMED_BY(tag, table->column));
    else if (won) won = atomic_load(&entry->state) == (tag | ENTRY_OPEN);
    const uint64_t expires = atomic_load(&entry->expires), size = atomic_load(&entry->size);
    won = won && size <= GRANT_ROOM && (!expires || now() * 1e9 < (double)expires);
    return won && exporter_is_there(table) ? (int)size : -1;
}

/* Ends the claiming of a `once` export, which leaves its entry open or closed. */
static void end_claiming(const Claim *self, int gate) {
    TableEntry *entry = &self->table->shared->entries[self->key.index];
    swap_state(entry, CLAIMED_BY(self->key.tag, self->table->column),
               self->key.tag | (uint64_t)gate);
}

void claim_commit(Claim *self) {
    if (!atomic_load(&self->holding) || !has_column(self->table)) return;
    atomic_fetch_add(&self->table->shared->entries[self->key.index].imports, 1);
    if (!atomic_exchange(&self->claiming, 0)) return;
    end_claiming(self, ENTRY_CLOSED);
    report_change(self->table->shared, self->key.index);
}

void claim_release(Claim *self) {
    const Table *table = self->table;
    if (!atomic_exchange(&self->holding, 0) || !has_column(table)) return;
    if (atomic_exchange(&self->claiming, 0)) end_claiming(self, ENTRY_OPEN);
    count_lease(&table->shared->entries[self->key.index].leases[table->column], -1);
    report_change(table->shared, self->key.index);
}

/* The exporter's side. */

void table_open_entry(Table *self, EntryKey key, const char *grant, size_t size, int once,
                      uint64_t name, double expires) {
    TableEntry *entry = &self->shared->entries[key.index];
    memcpy(entry->grant, grant, size);
    atomic_store_explicit(&entry->size, (uint32_t)size, memory_order_relaxed);
    atomic_store_explicit(&entry->once, (uint32_t)once, memory_order_relaxed);
    atomic_store_explicit(&entry->imports, 0, memory_order_relaxed);
    atomic_store_explicit(&entry->name, name, memory_order_relaxed);
    atomic_store_explicit(&entry->expires, expires < 1e10 ? (uint64_t)(expires * 1e9) : 0,
                          memory_order_relaxed);
    if (key.index >= self->used) atomic_store(&self->shared->used, self->used = key.index + 1u);
    atomic_store(&entry->state, key.tag | ENTRY_OPEN);
}

void table_close_entry(const Table *self, EntryKey key) {
    atomic_store(&self->shared->entries[key.index].state, key.tag | ENTRY_CLOSED);
}

int table_reserve(const Table *self, EntryKey key, int reserving) {
    const uint64_t open = key.tag | ENTRY_OPEN, reserved = CLAIMED_BY(key.tag, EXPORTER);
    return swap_state(&self->shared->entries[key.index], reserving ? open : reserved,
                      reserving ? reserved : open);
}

/* A state that is damaged counts as closed. */
int table_is_closed(const Table *self, EntryKey key) {
    const uint64_t state = atomic_load(&self->shared->entries[key.index].state),
                   claimant = state >> 2 & 255;
    const int known =
        claimant == EXPORTER || (claimant < TABLE_COLUMNS && self->columns >> claimant & 1);
    if (state == (key.tag | ENTRY_OPEN) || (known && state == CLAIMED_BY(key.tag, claimant)))
        return 0;
    if (state != (key.tag | ENTRY_CLOSED)) table_close_entry(self, key);
    return 1;
}

unsigned table_leases(const Table *self, unsigned index, uint64_t columns) {
    unsigned total = 0;
    for (columns &= self->columns; columns; columns &= columns - 1)
        total += atomic_load(&self->shared->entries[index].leases[__builtin_ctzll(columns)]);
    return total;
}

int table_column_has_leases(const Table *self, int column) {
    int found = 0;
    for (unsigned index = 0; index < self->used; index++)
        found |= atomic_load(&self->shared->entries[index].leases[column]);
    return found;
}

uint32_t table_open_column(Table *self, int column) {
    for (unsigned index = 0; index < self->used; index++)
        atomic_store(&self->shared->entries[index].leases[column], 0);
    self->columns |= UINT64_C(1) << column;
    return atomic_load(&self->shared->epochs[column]);
}

void table_clear_column(Table *self, int column) {
    atomic_fetch_add(&self->shared->epochs[column], 1);
    for (unsigned index = 0; index < self->used; index++) {
        TableEntry *entry = &self->shared->entries[index];
        uint64_t tag = TAG(atomic_load(&entry->state));
        swap_state(entry, CLAIMED_BY(tag, column), tag | ENTRY_OPEN);
        atomic_store(&entry->leases[column], 0);
        report_change(self->shared, index); /* the importer may have died before reporting */
    }
    self->columns &= ~(UINT64_C(1) << column);
}

static int any_change(Table *self) {
    for (unsigned word = 0; word * 64 < atomic_load(&self->used); word++)
        if (atomic_load(&self->shared->changed[word])) return 1;
    return 0;
}

/* Sleeps until there are changes to collect, or the table is stopped. Each export collects them
 * too, so while exports keep coming this does not return, and costs importers no system call. */
void table_await_changes(Table *self) {
    while (!atomic_load(&self->stopped)) {
        uint32_t collections = atomic_load(&self->collections);
        nap(BATCH_TIME);
        if (collections != atomic_load(&self->collections)) continue;
        if (any_change(self)) break;
        atomic_store(&self->shared->asleep, 1);
        /* It wakes by itself too, in case a stray write has cleared the flag. */
        if (!any_change(self) && !atomic_load(&self->stopped))
            futex_sleep(&self->shared->asleep, 1, 1.0);
        atomic_store(&self->shared->asleep, 0);
    }
}

void table_stop(Table *self) {
    atomic_store(&self->stopped, 1);
    wake_exporter(self->shared);
}
