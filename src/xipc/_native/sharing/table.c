/* The export table: shared pages in which importers take and end leases without the exporter.
 * The layout is a released format: see docs/formats.md.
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
 * socket, and `clear` then undoes all that the column held. */
#include "native.h"

#include <errno.h>
#include <poll.h>
#include <sys/random.h>

#define TABLE_ENTRIES 4096
#define TABLE_COLUMNS 64
#define ENTRY_BYTES 4096
#define MOST_LEASES 255 /* of one process on one entry; the rest go by the socket */
#define EXPORTER 255    /* the claimant, for a lease that the exporter grants over the socket */
#define BATCH_TIME 1e-3
#define MIX UINT64_C(0x9e3779b97f4a7c15)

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
    uint8_t reserved[32];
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

typedef struct {
    PyObject_HEAD
    PyObject *owner; /* keeps the pages mapped */
    SharedTable *shared;
    /* An importer's */
    int column, socket;
    uint32_t epoch;
    /* The exporter's */
    uint64_t columns; /* a bit for each one that is given out */
    _Atomic uint32_t used, collections, stopped;
    PyObject **records;     /* by entry: (secret, the export or its bare record), or NULL */
    uint16_t *free_entries; /* the last one freed is the next one used, so few pages are touched */
    unsigned free_count;
    Py_ssize_t bare; /* how many records are bare tuples, which C settles by itself */
    unsigned born;
} Table;

typedef struct {
    PyObject_HEAD
    Table *table;
    PyObject *grant;
    uint64_t tag;
    unsigned index, born;
    _Atomic int holding, claiming, shared;
} Claim;

/* The table holds no secret. The first two bytes of one are its entry's index. */
static int read_secret(PyObject *secret, unsigned *index, uint64_t *tag) {
    uint64_t halves[2];
    if (PyBytes_Size(secret) != sizeof halves)
        return PyErr_SetString(PyExc_ValueError, "not a secret"), 0;
    memcpy(halves, PyBytes_AsString(secret), sizeof halves);
    *index = halves[0] & 0xffff;
    return *tag = TAG((halves[0] * MIX ^ halves[1]) * MIX), 1;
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

void claim_release(PyObject *object) {
    Claim *self = (Claim *)object;
    Table *table = self->table;
    if (atomic_load(&self->shared)) return;
    if (self->born != forks || !atomic_exchange(&self->holding, 0) || !has_column(table)) return;
    TableEntry *entry = &table->shared->entries[self->index];
    if (atomic_exchange(&self->claiming, 0))
        swap_state(entry, CLAIMED_BY(self->tag, table->column), self->tag | ENTRY_OPEN);
    count_lease(&entry->leases[table->column], -1);
    report_change(table->shared, self->index);
}

static int exporter_is_there(const Table *table) {
    struct pollfd check = {table->socket, POLLRDHUP, 0};
    return poll(&check, 1, 0) == 0;
}

/* A Claim, or None if the entry cannot be claimed. The import then asks over the socket. */
static PyObject *claim(Table *table, unsigned index, uint64_t tag) {
    if (index >= TABLE_ENTRIES || table->column < 0) Py_RETURN_NONE;
    TableEntry *entry = &table->shared->entries[index];
    if (atomic_load(&entry->state) != (tag | ENTRY_OPEN) || !has_column(table)) Py_RETURN_NONE;
    Claim *self = (Claim *)PyType_GenericAlloc(claim_type, 0);
    if (!self) return NULL;
    self->table = (Table *)Py_NewRef(OBJECT(table));
    self->index = index, self->tag = tag, self->born = forks;
    int won = self->holding = count_lease(&entry->leases[table->column], 1);
    if (won && atomic_load(&entry->once))
        won = self->claiming = swap_state(entry, tag | ENTRY_OPEN, CLAIMED_BY(tag, table->column));
    else if (won) won = atomic_load(&entry->state) == (tag | ENTRY_OPEN);
    const uint64_t expires = atomic_load(&entry->expires), size = atomic_load(&entry->size);
    won = won && size <= sizeof entry->grant && (!expires || now() * 1e9 < (double)expires);
    if (won && exporter_is_there(table)) {
        self->grant = PyBytes_FromStringAndSize(entry->grant, (Py_ssize_t)size);
        if (self->grant) return OBJECT(self);
    }
    Py_DECREF(OBJECT(self));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *table_claim(PyObject *self, PyObject *secret) {
    unsigned index;
    uint64_t tag;
    return read_secret(secret, &index, &tag) ? claim((Table *)self, index, tag) : NULL;
}

static PyObject *table_claim_name(PyObject *self, PyObject *digest) {
    SharedTable *shared = ((Table *)self)->shared;
    uint64_t name;
    if (!as_u64(digest, &name)) return NULL;
    for (unsigned index = 0, used = atomic_load(&shared->used);
         index < used && index < TABLE_ENTRIES; index++) {
        uint64_t state =
            atomic_load(&shared->entries[index].state); /* first: its tag guards the name */
        if (GATE(state) == ENTRY_OPEN && atomic_load(&shared->entries[index].name) == name)
            return claim((Table *)self, index, TAG(state));
    }
    Py_RETURN_NONE;
}

PyObject *claim_grant(PyObject *self) { return ((Claim *)self)->grant; }
void claim_share(PyObject *self) { ((Claim *)self)->shared = 1; }

void claim_commit(PyObject *object) {
    Claim *self = (Claim *)object;
    Table *table = self->table;
    if (atomic_exchange(&self->claiming, 0)) {
        TableEntry *entry = &table->shared->entries[self->index];
        swap_state(entry, CLAIMED_BY(self->tag, table->column), self->tag | ENTRY_CLOSED);
        report_change(table->shared, self->index);
    }
}

static PyObject *py_commit(PyObject *self, PyObject *unused) {
    claim_commit(self);
    Py_RETURN_NONE;
}

static PyObject *claim_end(PyObject *self, PyObject *unused) {
    claim_release(self);
    Py_RETURN_NONE;
}

typedef struct {
    uint16_t index;
    uint8_t column, mark[5];
    uint64_t tag;
} LeaseId;

#define LEASE_MARK "table"

/* The lease's id, which another process quotes to borrow from it. */
static PyObject *claim_id(PyObject *object, PyObject *unused) {
    Claim *self = (Claim *)object;
    LeaseId id = {(uint16_t)self->index, (uint8_t)self->table->column, LEASE_MARK, self->tag};
    return PyBytes_FromStringAndSize((const char *)&id, sizeof id);
}

static void claim_dealloc(Claim *self) {
    self->shared = 0;
    claim_release(OBJECT(self));
    Py_XDECREF(self->grant);
    Py_DECREF(OBJECT(self->table));
    free_instance(OBJECT(self));
}

/* The exporter's side. It names an entry by the export's secret. */

static TableEntry *entry_of(Table *self, PyObject *secret, uint64_t *tag) {
    unsigned index;
    if (!read_secret(secret, &index, tag)) return NULL;
    if (index < TABLE_ENTRIES) return &self->shared->entries[index];
    return (TableEntry *)PyErr_Format(PyExc_IndexError, "there is no entry %u", index);
}

static PyObject *table_close(PyObject *self, PyObject *secret) {
    uint64_t tag;
    TableEntry *entry = entry_of((Table *)self, secret, &tag);
    if (entry) atomic_store(&entry->state, tag | ENTRY_CLOSED);
    return entry ? Py_NewRef(Py_None) : NULL;
}

static PyObject *swap_as_exporter(PyObject *self, PyObject *secret, int reserving) {
    uint64_t tag;
    TableEntry *entry = entry_of((Table *)self, secret, &tag);
    if (!entry) return NULL;
    uint64_t open = tag | ENTRY_OPEN, reserved = CLAIMED_BY(tag, EXPORTER);
    return PyBool_FromLong(
        swap_state(entry, reserving ? open : reserved, reserving ? reserved : open));
}

static PyObject *table_reserve(PyObject *self, PyObject *secret) {
    return swap_as_exporter(self, secret, 1);
}
static PyObject *table_reopen(PyObject *self, PyObject *secret) {
    return swap_as_exporter(self, secret, 0);
}

static unsigned leases_in(const Table *self, TableEntry *entry, uint64_t columns) {
    unsigned total = 0;
    for (columns &= self->columns; columns; columns &= columns - 1)
        total += atomic_load(&entry->leases[__builtin_ctzll(columns)]);
    return total;
}

/* A state that is damaged counts as closed. Read the leases after this. */
static int is_closed(Table *self, TableEntry *entry, uint64_t tag) {
    uint64_t state = atomic_load(&entry->state), claimant = state >> 2 & 255;
    int known = claimant == EXPORTER || (claimant < TABLE_COLUMNS && self->columns >> claimant & 1);
    if (state == (tag | ENTRY_OPEN) || (known && state == CLAIMED_BY(tag, claimant))) return 0;
    if (state != (tag | ENTRY_CLOSED)) atomic_store(&entry->state, tag | ENTRY_CLOSED);
    return 1;
}

static PyObject *table_look(PyObject *self, PyObject *secret) {
    uint64_t tag;
    TableEntry *entry = entry_of((Table *)self, secret, &tag);
    if (!entry) return NULL;
    const int closed = is_closed((Table *)self, entry, tag);
    return Py_BuildValue("NI", PyBool_FromLong(closed),
                         leases_in((Table *)self, entry, UINT64_MAX));
}

static int is_bare(PyObject *pair) { return PyTuple_CheckExact(PyTuple_GetItem(pair, 1)); }

static void free_entry(Table *self, unsigned index) {
    self->bare -= is_bare(self->records[index]);
    self->free_entries[self->free_count++] = (uint16_t)index;
    REPLACE(self->records[index], NULL);
}

/* Settles the bare records that importers have changed. The other changes go to `exports` if that
 * is given, and else stay for the thread that awaits them. */
static int collect(Table *self, PyObject *exports) {
    int result = 0, left = 0;
    for (unsigned word = 0; word * 64 < self->used; word++) {
        _Atomic uint64_t *changed = &self->shared->changed[word];
        for (uint64_t bits = atomic_load(changed); bits; bits &= bits - 1) {
            const unsigned index = word * 64 + (unsigned)__builtin_ctzll(bits);
            PyObject *pair = self->records[index];
            uint64_t tag;
            if (pair && !exports && !is_bare(pair)) {
                left = 1;
                continue;
            }
            atomic_fetch_and(changed, ~(bits & -bits));
            TableEntry *entry = pair ? entry_of(self, PyTuple_GetItem(pair, 0), &tag) : NULL;
            if (entry && !is_bare(pair)) result |= PyList_Append(exports, PyTuple_GetItem(pair, 1));
            else if (entry && is_closed(self, entry, tag) && !leases_in(self, entry, UINT64_MAX))
                free_entry(self, index);
        }
    }
    if (!left) atomic_fetch_add(&self->collections, 1);
    return result;
}

static PyObject *table_changes(PyObject *self, PyObject *unused) {
    PyObject *exports = PyList_New(0);
    if (exports && collect((Table *)self, exports) < 0) Py_CLEAR(exports);
    return exports;
}

/* One system call serves many secrets. A forked child has a table of its own, and draws anew. */
static int draw(char *out, size_t size) {
    static char pool[256];
    static size_t left;
    static unsigned drawn_in;
    if (left < size || drawn_in != forks) {
        while (getrandom(pool, sizeof pool, 0) != sizeof pool)
            if (errno != EINTR) return PyErr_SetFromErrno(PyExc_OSError), -1;
        left = sizeof pool, drawn_in = forks;
    }
    return memcpy(out, pool + (left -= size), size), 0;
}

/* Opens an entry, and gives its secret. None if there is no room. */
PyObject *table_enter(PyObject *object, PyObject *record, PyObject *grant, int once, uint64_t name,
                      double expires) {
    Table *self = (Table *)object;
    const Py_ssize_t size = PyBytes_Size(grant);
    PyObject *secret = size < 0 ? NULL : PyBytes_FromStringAndSize(NULL, SECRET_BYTES);
    PyObject *pair = secret ? PyTuple_Pack(2, secret, record) : NULL;
    if (pair && self->records) collect(self, NULL);
    /* Nothing below lets another thread run. */
    if (!pair || draw(PyBytes_AsString(secret), SECRET_BYTES) < 0)
        return RELEASE(secret, pair), NULL;
    if (size > (Py_ssize_t)sizeof self->shared->entries->grant || !self->free_count ||
        self->stopped || self->born != forks)
        return RELEASE(secret, pair), Py_NewRef(Py_None);
    const uint16_t index = self->free_entries[--self->free_count];
    memcpy(PyBytes_AsString(secret), &index, sizeof index);
    self->records[index] = pair, self->bare += is_bare(pair);

    uint64_t tag;
    TableEntry *entry = entry_of(self, secret, &tag);
    memcpy(entry->grant, PyBytes_AsString(grant), (size_t)size);
    atomic_store_explicit(&entry->size, (uint32_t)size, memory_order_relaxed);
    atomic_store_explicit(&entry->once, (uint32_t)once, memory_order_relaxed);
    atomic_store_explicit(&entry->name, name, memory_order_relaxed);
    atomic_store_explicit(&entry->expires, expires < 1e10 ? (uint64_t)(expires * 1e9) : 0,
                          memory_order_relaxed);
    if (index >= self->used) atomic_store(&self->shared->used, self->used = index + 1u);
    atomic_store(&entry->state, tag | ENTRY_OPEN);
    return secret;
}

static PyObject *py_enter(PyObject *self, PyObject *args) {
    PyObject *export, *grant;
    uint64_t name;
    double expires;
    int once;
    if (!PyArg_ParseTuple(args, "OOpO&d", &export, &grant, &once, as_u64, &name, &expires))
        return NULL;
    return table_enter(self, export, grant, once, name, expires);
}

/* With None in place of the export, the entry is freed. False if that secret's entry has gone. */
static PyObject *table_set_record(PyObject *object, PyObject *args) {
    Table *self = (Table *)object;
    PyObject *secret, *export, *pair;
    uint64_t tag;
    if (!PyArg_ParseTuple(args, "OO", &secret, &export) ||
        !(pair = PyTuple_Pack(2, secret, export)))
        return NULL;
    TableEntry *entry = entry_of(self, secret, &tag);
    const unsigned index = entry ? (unsigned)(entry - self->shared->entries) : 0;
    const int there =
        entry && self->records[index] && PyTuple_GetItem(self->records[index], 0) == secret;
    if (there && export == Py_None) {
        free_entry(self, index);
    } else if (there) {
        self->bare -= is_bare(self->records[index]);
        REPLACE(self->records[index], Py_NewRef(pair));
    }
    Py_DECREF(pair);
    return entry ? PyBool_FromLong(there) : NULL;
}

static PyObject *table_bare_records(PyObject *object, PyObject *unused) {
    Table *self = (Table *)object;
    PyObject *pairs = PyList_New(0);
    for (unsigned index = 0; pairs && self->bare && index < self->used; index++)
        if (self->records[index] && is_bare(self->records[index]) &&
            PyList_Append(pairs, self->records[index]) < 0)
            Py_CLEAR(pairs);
    return pairs;
}

static int as_column(PyObject *object, void *out) {
    long column = PyLong_AsLong(object);
    if (column >= 0 && column < TABLE_COLUMNS) return *(int *)out = (int)column, 1;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "there is no column %ld", column);
    return 0;
}

static PyObject *table_leases(PyObject *self, PyObject *args) {
    PyObject *secret;
    uint64_t tag;
    int column;
    if (!PyArg_ParseTuple(args, "OO&", &secret, as_column, &column)) return NULL;
    TableEntry *entry = entry_of((Table *)self, secret, &tag);
    return entry ? PyLong_FromUnsignedLong(leases_in((Table *)self, entry, UINT64_C(1) << column))
                 : NULL;
}

/* The secret of the export on which `lease` is the id of a live claim, or None. */
static PyObject *table_leased(PyObject *object, PyObject *lease) {
    Table *self = (Table *)object;
    LeaseId id = {0};
    uint64_t tag;
    if (PyBytes_Size(lease) == sizeof id) memcpy(&id, PyBytes_AsString(lease), sizeof id);
    if (PyErr_Occurred()) return NULL;
    if (memcmp(id.mark, LEASE_MARK, sizeof id.mark) || id.index >= self->used ||
        id.column >= TABLE_COLUMNS || !self->records[id.index])
        Py_RETURN_NONE;
    PyObject *secret = PyTuple_GetItem(self->records[id.index], 0);
    TableEntry *entry = entry_of(self, secret, &tag);
    return Py_NewRef(tag == id.tag && leases_in(self, entry, UINT64_C(1) << id.column) ? secret
                                                                                       : Py_None);
}

static PyObject *table_column_has_leases(PyObject *object, PyObject *argument) {
    Table *self = (Table *)object;
    int column, found = 0;
    if (!as_column(argument, &column)) return NULL;
    for (unsigned index = 0; index < self->used; index++)
        found |= atomic_load(&self->shared->entries[index].leases[column]);
    return PyBool_FromLong(found);
}

static PyObject *table_open_column(PyObject *object, PyObject *argument) {
    Table *self = (Table *)object;
    int column;
    if (!as_column(argument, &column)) return NULL;
    for (unsigned index = 0; index < self->used; index++)
        atomic_store(&self->shared->entries[index].leases[column], 0);
    self->columns |= UINT64_C(1) << column;
    return PyLong_FromUnsignedLong(atomic_load(&self->shared->epochs[column]));
}

static PyObject *table_clear(PyObject *object, PyObject *argument) {
    Table *self = (Table *)object;
    int column;
    if (!as_column(argument, &column)) return NULL;
    atomic_fetch_add(&self->shared->epochs[column], 1);
    for (unsigned index = 0; index < self->used; index++) {
        TableEntry *entry = &self->shared->entries[index];
        uint64_t tag = TAG(atomic_load(&entry->state));
        swap_state(entry, CLAIMED_BY(tag, column), tag | ENTRY_OPEN);
        atomic_store(&entry->leases[column], 0);
        report_change(self->shared, index); /* the importer may have died before reporting */
    }
    self->columns &= ~(UINT64_C(1) << column);
    Py_RETURN_NONE;
}

static int any_change(Table *self) {
    for (unsigned word = 0; word * 64 < atomic_load(&self->used); word++)
        if (atomic_load(&self->shared->changed[word])) return 1;
    return 0;
}

/* Sleeps until there are changes to collect; False once the table is stopped. Each export collects
 * them too, so while exports keep coming this thread takes no GIL, and costs importers no system
 * call. */
static PyObject *table_await_changes(PyObject *object, PyObject *unused) {
    Table *self = (Table *)object;
    Py_BEGIN_ALLOW_THREADS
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
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(!atomic_load(&self->stopped));
}

static PyObject *table_stop(PyObject *object, PyObject *unused) {
    Table *self = (Table *)object;
    if (self->free_count < TABLE_ENTRIES) Py_RETURN_FALSE;
    atomic_store(&self->stopped, 1);
    wake_exporter(self->shared);
    Py_RETURN_TRUE;
}

/* (owner, address) makes a table, and (owner, address, column, epoch, socket) opens an exporter's.
 */
static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *owner;
    SharedTable *shared;
    int column = -1, socket = -1;
    unsigned epoch = 0;
    if (!PyArg_ParseTuple(args, "OO&|O&Ii", &owner, as_address, &shared, as_column, &column, &epoch,
                          &socket))
        return NULL;
    if (column < 0) memcpy(shared->magic, "xipctabl", 8);
    if (memcmp(shared->magic, "xipctabl", 8))
        return PyErr_Format(PyExc_ValueError, "not an export table");
    Table *self = (Table *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = Py_NewRef(owner), self->shared = shared;
    self->column = column, self->epoch = epoch, self->socket = socket, self->born = forks;
    if (column >= 0) return OBJECT(self);
    self->records = calloc(TABLE_ENTRIES, sizeof *self->records);
    self->free_entries = malloc(TABLE_ENTRIES * sizeof *self->free_entries);
    if (!self->records || !self->free_entries) return Py_DECREF(OBJECT(self)), PyErr_NoMemory();
    for (; self->free_count < TABLE_ENTRIES; self->free_count++)
        self->free_entries[self->free_count] = (uint16_t)(TABLE_ENTRIES - 1 - self->free_count);
    return OBJECT(self);
}

static void table_dealloc(Table *self) {
    release_all((void **)self->records, self->used);
    free(self->records);
    free(self->free_entries);
    Py_DECREF(self->owner);
    free_instance(OBJECT(self));
}

static PyMethodDef table_methods[] = {
    {"claim", table_claim, METH_O, NULL},
    {"claim_name", table_claim_name, METH_O, NULL},
    {"enter", py_enter, METH_VARARGS, NULL},
    {"set_record", table_set_record, METH_VARARGS, NULL},
    {"bare_records", table_bare_records, METH_NOARGS, NULL},
    {"close", table_close, METH_O, NULL},
    {"reserve", table_reserve, METH_O, NULL},
    {"reopen", table_reopen, METH_O, NULL},
    {"look", table_look, METH_O, NULL},
    {"leases", table_leases, METH_VARARGS, NULL},
    {"leased", table_leased, METH_O, NULL},
    {"has_leases", table_column_has_leases, METH_O, NULL},
    {"open_column", table_open_column, METH_O, NULL},
    {"clear", table_clear, METH_O, NULL},
    {"changes", table_changes, METH_NOARGS, NULL},
    {"await_changes", table_await_changes, METH_NOARGS, NULL},
    {"stop", table_stop, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot table_slots[] = {
    {Py_tp_new, table_new},
    {Py_tp_dealloc, table_dealloc},
    {Py_tp_methods, table_methods},
    {0, NULL},
};

PyType_Spec table_spec = {"xipc._native.ext.Table", sizeof(Table), 0, Py_TPFLAGS_DEFAULT,
                          table_slots};

static PyMethodDef claim_methods[] = {
    {"commit", py_commit, METH_NOARGS, NULL},
    {"end", claim_end, METH_NOARGS, NULL},
    {"id", claim_id, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef claim_members[] = {FIELD(Claim, grant, T_OBJECT_EX), {0}};

static PyType_Slot claim_slots[] = {
    {Py_tp_dealloc, claim_dealloc},
    {Py_tp_methods, claim_methods},
    {Py_tp_members, claim_members},
    {0, NULL},
};

PyType_Spec claim_spec = {
    "xipc._native.ext.Claim",
    sizeof(Claim),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    claim_slots,
};
