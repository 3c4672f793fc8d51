/* See table.h. */
#include "sharing/table.h"
#include "sharing/claim.h"

#include <errno.h>
#include <sys/random.h>

#define ALL_COLUMNS UINT64_MAX

typedef struct {
    PyObject_HEAD
    PyObject *owner; /* keeps the pages mapped */
    Table table;
    /* The rest is the exporter's. */
    PyObject **records;     /* by entry: (secret, the export or its bare record), or NULL */
    uint16_t *free_entries; /* the last one freed is the next one used, so few pages are touched */
    unsigned free_count;
    Py_ssize_t bare; /* how many records are bare tuples, which C settles by itself */
    unsigned born;
} TableObject;

static Table *table_in(PyObject *object) { return &((TableObject *)object)->table; }

static int as_key(PyObject *secret, EntryKey *key) {
    if (PyBytes_Size(secret) == SECRET_BYTES) {
        *key = key_of(PyBytes_AsString(secret));
        return 1;
    }
    PyErr_SetString(PyExc_ValueError, "not a secret");
    return 0;
}

PyObject *table_claim(PyObject *self, PyObject *secret) {
    EntryKey key;
    return as_key(secret, &key) ? claim_new(self, table_in(self), key) : NULL;
}

static PyObject *py_claim_name(PyObject *self, PyObject *digest) {
    EntryKey key;
    uint64_t name;
    if (!as_u64(digest, &name)) return NULL;
    if (!table_find(table_in(self), name, &key)) Py_RETURN_NONE;
    return claim_new(self, table_in(self), key);
}

/* The exporter's side. It names an entry by the export's secret. */

static int as_entry(PyObject *secret, void *out) {
    EntryKey *key = out;
    if (!as_key(secret, key)) return 0;
    if (key->index >= TABLE_ENTRIES)
        PyErr_Format(PyExc_IndexError, "there is no entry %u", key->index);
    return key->index < TABLE_ENTRIES;
}

static PyObject *py_close(PyObject *self, PyObject *secret) {
    EntryKey key;
    if (!as_entry(secret, &key)) return NULL;
    table_close_entry(table_in(self), key);
    Py_RETURN_NONE;
}

static PyObject *py_reserve(PyObject *self, PyObject *secret) {
    EntryKey key;
    return as_entry(secret, &key) ? PyBool_FromLong(table_reserve(table_in(self), key, 1)) : NULL;
}

static PyObject *py_reopen(PyObject *self, PyObject *secret) {
    EntryKey key;
    return as_entry(secret, &key) ? PyBool_FromLong(table_reserve(table_in(self), key, 0)) : NULL;
}

static PyObject *py_look(PyObject *self, PyObject *secret) {
    EntryKey key;
    if (!as_entry(secret, &key)) return NULL;
    const int closed = table_is_closed(table_in(self), key);
    return Py_BuildValue("NI", PyBool_FromLong(closed),
                         table_leases(table_in(self), key.index, ALL_COLUMNS));
}

static PyObject *py_imports(PyObject *self, PyObject *secret) {
    EntryKey key;
    if (!as_entry(secret, &key)) return NULL;
    return PyLong_FromUnsignedLongLong(
        atomic_load(&table_in(self)->shared->entries[key.index].imports));
}

static int is_bare(PyObject *pair) { return PyTuple_CheckExact(PyTuple_GetItem(pair, 1)); }

static void free_entry(TableObject *self, unsigned index) {
    self->bare -= is_bare(self->records[index]);
    self->free_entries[self->free_count++] = (uint16_t)index;
    REPLACE(self->records[index], NULL);
}

/* Settles the bare records that importers have changed. The other changes go to `exports` if that
 * is given, and else stay for the thread that awaits them. */
static int collect(TableObject *self, PyObject *exports) {
    Table *table = &self->table;
    int result = 0, left = 0;
    for (unsigned word = 0; word * 64 < table->used; word++) {
        _Atomic uint64_t *changed = &table->shared->changed[word];
        for (uint64_t bits = atomic_load(changed); bits; bits &= bits - 1) {
            const unsigned index = word * 64 + (unsigned)__builtin_ctzll(bits);
            PyObject *pair = self->records[index];
            EntryKey key;
            if (pair && !exports && !is_bare(pair)) {
                left = 1;
                continue;
            }
            atomic_fetch_and(changed, ~(bits & -bits));
            if (!pair || !as_entry(PyTuple_GetItem(pair, 0), &key)) continue;
            if (!is_bare(pair)) result |= PyList_Append(exports, PyTuple_GetItem(pair, 1));
            else if (table_is_closed(table, key) && !table_leases(table, key.index, ALL_COLUMNS))
                free_entry(self, index);
        }
    }
    if (!left) atomic_fetch_add(&table->collections, 1);
    return result;
}

static PyObject *py_changes(PyObject *self, PyObject *unused) {
    PyObject *exports = PyList_New(0);
    if (exports && collect((TableObject *)self, exports) < 0) Py_CLEAR(exports);
    return exports;
}

/* One system call serves many secrets. A forked child has a table of its own, and draws anew. */
static int draw(char *out, size_t size) {
    static char pool[256];
    static size_t left;
    static unsigned drawn_in;
    if (left < size || drawn_in != forks) {
        while (getrandom(pool, sizeof pool, 0) != sizeof pool)
            if (errno != EINTR) return discard(PyErr_SetFromErrno(PyExc_OSError));
        left = sizeof pool;
        drawn_in = forks;
    }
    memcpy(out, pool + (left -= size), size);
    return 0;
}

PyObject *table_enter(PyObject *object, PyObject *record, PyObject *grant, int once, uint64_t name,
                      double expires, PyObject *secrets) {
    TableObject *self = (TableObject *)object;
    const Py_ssize_t size = PyBytes_Size(grant);
    PyObject *secret = size < 0 ? NULL : PyBytes_FromStringAndSize(NULL, SECRET_BYTES);
    PyObject *pair = secret ? PyTuple_Pack(2, secret, record) : NULL;
    if (pair && self->records) collect(self, NULL);
    /* Nothing below lets another thread run. */
    if (!pair || draw(PyBytes_AsString(secret), SECRET_BYTES) < 0) {
        RELEASE(secret, pair);
        return NULL;
    }
    if (size > (Py_ssize_t)GRANT_ROOM || !self->free_count || self->table.stopped ||
        self->born != forks) {
        RELEASE(secret, pair);
        return Py_NewRef(Py_None);
    }
    if (secrets && PyList_Append(secrets, secret) < 0) {
        RELEASE(secret, pair);
        return NULL;
    }
    const uint16_t index = self->free_entries[--self->free_count];
    memcpy(PyBytes_AsString(secret), &index, sizeof index);
    self->records[index] = pair;
    self->bare += is_bare(pair);
    table_open_entry(&self->table, key_of(PyBytes_AsString(secret)), PyBytes_AsString(grant),
                     (size_t)size, once, name, expires);
    return secret;
}

static PyObject *py_enter(PyObject *self, PyObject *args) {
    PyObject *export, *grant, *secrets = NULL;
    uint64_t name;
    double expires;
    int once;
    if (!PyArg_ParseTuple(args, "OOpO&d|O", &export, &grant, &once, as_u64, &name, &expires,
                          &secrets))
        return NULL;
    return table_enter(self, export, grant, once, name, expires, secrets);
}

/* With None in place of the export, the entry is freed. False if that secret's entry has gone. */
static PyObject *py_set_record(PyObject *object, PyObject *args) {
    TableObject *self = (TableObject *)object;
    PyObject *secret, *export, *pair;
    EntryKey key;
    if (!PyArg_ParseTuple(args, "OO", &secret, &export) || !as_entry(secret, &key) ||
        !(pair = PyTuple_Pack(2, secret, export)))
        return NULL;
    PyObject **record = &self->records[key.index];
    const int there = *record && PyTuple_GetItem(*record, 0) == secret;
    if (there && export == Py_None) {
        free_entry(self, key.index);
    } else if (there) {
        self->bare -= is_bare(*record);
        REPLACE(*record, Py_NewRef(pair));
    }
    Py_DECREF(pair);
    return PyBool_FromLong(there);
}

static PyObject *py_bare_records(PyObject *object, PyObject *unused) {
    TableObject *self = (TableObject *)object;
    PyObject *pairs = PyList_New(0);
    for (unsigned index = 0; pairs && self->bare && index < self->table.used; index++)
        if (self->records[index] && is_bare(self->records[index]) &&
            PyList_Append(pairs, self->records[index]) < 0)
            Py_CLEAR(pairs);
    return pairs;
}

static int as_column(PyObject *object, void *out) {
    long column = PyLong_AsLong(object);
    if (column >= 0 && column < TABLE_COLUMNS) {
        *(int *)out = (int)column;
        return 1;
    }
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "there is no column %ld", column);
    return 0;
}

static PyObject *py_leases(PyObject *self, PyObject *args) {
    EntryKey key;
    int column;
    if (!PyArg_ParseTuple(args, "O&O&", as_entry, &key, as_column, &column)) return NULL;
    return PyLong_FromUnsignedLong(table_leases(table_in(self), key.index, UINT64_C(1) << column));
}

/* The secret of the export on which `lease` is the id of a live claim, or None. */
static PyObject *py_leased(PyObject *object, PyObject *lease) {
    TableObject *self = (TableObject *)object;
    LeaseId id = {0};
    if (PyBytes_Size(lease) == sizeof id) memcpy(&id, PyBytes_AsString(lease), sizeof id);
    if (PyErr_Occurred()) return NULL;
    if (memcmp(id.mark, LEASE_MARK, sizeof id.mark) || id.index >= self->table.used ||
        id.column >= TABLE_COLUMNS || !self->records[id.index])
        Py_RETURN_NONE;
    PyObject *secret = PyTuple_GetItem(self->records[id.index], 0);
    const int live = key_of(PyBytes_AsString(secret)).tag == id.tag &&
                     table_leases(&self->table, id.index, UINT64_C(1) << id.column);
    return Py_NewRef(live ? secret : Py_None);
}

static PyObject *py_has_leases(PyObject *self, PyObject *argument) {
    int column;
    if (!as_column(argument, &column)) return NULL;
    return PyBool_FromLong(table_column_has_leases(table_in(self), column));
}

static PyObject *py_open_column(PyObject *self, PyObject *argument) {
    int column;
    if (!as_column(argument, &column)) return NULL;
    return PyLong_FromUnsignedLong(table_open_column(table_in(self), column));
}

static PyObject *py_clear(PyObject *self, PyObject *argument) {
    int column;
    if (!as_column(argument, &column)) return NULL;
    table_clear_column(table_in(self), column);
    Py_RETURN_NONE;
}

static PyObject *py_await_changes(PyObject *self, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    table_await_changes(table_in(self));
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(!atomic_load(&table_in(self)->stopped));
}

static PyObject *py_stop(PyObject *self, PyObject *unused) {
    if (((TableObject *)self)->free_count < TABLE_ENTRIES) Py_RETURN_FALSE;
    table_stop(table_in(self));
    Py_RETURN_TRUE;
}

/* (owner, address) makes a table, and (owner, address, column, epoch, socket) opens a peer's. */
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
    TableObject *self = (TableObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->owner = Py_NewRef(owner);
    self->table = (Table){.shared = shared, .column = column, .socket = socket, .epoch = epoch};
    self->born = forks;
    if (column >= 0) return OBJECT(self);
    self->records = calloc(TABLE_ENTRIES, sizeof *self->records);
    self->free_entries = malloc(TABLE_ENTRIES * sizeof *self->free_entries);
    if (!self->records || !self->free_entries) {
        Py_DECREF(OBJECT(self));
        return PyErr_NoMemory();
    }
    for (; self->free_count < TABLE_ENTRIES; self->free_count++)
        self->free_entries[self->free_count] = (uint16_t)(TABLE_ENTRIES - 1 - self->free_count);
    return OBJECT(self);
}

static void table_dealloc(TableObject *self) {
    release_all((void **)self->records, self->table.used);
    free(self->records);
    free(self->free_entries);
    Py_DECREF(self->owner);
    free_instance(OBJECT(self));
}

static PyMethodDef table_methods[] = {
    {"claim", table_claim, METH_O, NULL},
    {"claim_name", py_claim_name, METH_O, NULL},
    {"enter", py_enter, METH_VARARGS, NULL},
    {"set_record", py_set_record, METH_VARARGS, NULL},
    {"bare_records", py_bare_records, METH_NOARGS, NULL},
    {"close", py_close, METH_O, NULL},
    {"reserve", py_reserve, METH_O, NULL},
    {"reopen", py_reopen, METH_O, NULL},
    {"look", py_look, METH_O, NULL},
    {"imports", py_imports, METH_O, NULL},
    {"leases", py_leases, METH_VARARGS, NULL},
    {"leased", py_leased, METH_O, NULL},
    {"has_leases", py_has_leases, METH_O, NULL},
    {"open_column", py_open_column, METH_O, NULL},
    {"clear", py_clear, METH_O, NULL},
    {"changes", py_changes, METH_NOARGS, NULL},
    {"await_changes", py_await_changes, METH_NOARGS, NULL},
    {"stop", py_stop, METH_NOARGS, NULL},
    {0},
};

DEFINE_TYPE(table, TableObject, .name = IN_EXT("Table"), .new = table_new, .dealloc = table_dealloc,
            .methods = table_methods);
