/* Legacy, managed, pool and registered memory, and what pointers say of themselves. */
#include "standin.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>

#define MAGIC UINT64_C(0x6e69646e617473)
#define CAPACITY ((size_t)16 << 30)
#define POOL_BLOCK ((size_t)32 << 20)

static Range *ranges;
static uint64_t last_id;
static Pool default_pools[DEVICES];

Range *range_at(const void *ptr) {
    Range *range = ranges;
    while (range && ((char *)ptr < range->base || (char *)ptr >= range->base + range->size))
        range = range->next;
    return range;
}

Range *add_range(char *base, size_t size, RangeKind kind, int ordinal) {
    Range *range = malloc(sizeof *range);
    unsigned access = kind == MAPPED ? 0 : kind == LEGACY || kind == POOLED ? 1u << ordinal : ~0u;
    *range =
        (Range){ranges,         base, size, kind, ordinal, -1, .readers = access, .writers = access,
                .id = ++last_id};
    return ranges = range;
}

void remove_range(Range *range) {
    Range **link = &ranges;
    while (*link != range) link = &(*link)->next;
    *link = range->next;
    if (range->fd >= 0) close(range->fd);
    free(range);
}

/* Whether the context may touch these bytes, which must be known to the driver. */
int reachable(const Context *context, const void *ptr, size_t size, int write) {
    for (const char *at = ptr; at < (char *)ptr + size;) {
        Range *range = range_at(at);
        if (!range) return 0;
        unsigned allowed = write ? range->writers : range->readers;
        if (range->pool) allowed = range->pool->access;
        int as_peer = range->kind == LEGACY && context->peers & 1u << range->ordinal;
        if (!(allowed & 1u << context->ordinal) && !as_peer) return 0;
        at = range->base + range->size;
    }
    return 1;
}

/* Only what this process has mapped counts. */
static size_t free_bytes(void) {
    size_t used = 0;
    for (Range *range = ranges; range; range = range->next)
        if (range->kind != REGISTERED) used += range->size;
    return used < CAPACITY ? CAPACITY - used : 0;
}

int cuMemGetInfo(size_t *free, size_t *total) {
    ENTER_CONTEXT;
    return *free = free_bytes(), *total = CAPACITY, OK;
}

int new_file(const char *name, size_t size, int *fd) {
    if (!size) return INVALID_VALUE;
    if (size > free_bytes()) return OUT_OF_MEMORY;
    if ((*fd = memfd_create(name, MFD_CLOEXEC)) < 0) return OPERATING_SYSTEM;
    return ftruncate(*fd, (off_t)size) ? OUT_OF_MEMORY : OK;
}

static uint64_t inode_of(int fd) {
    struct stat status;
    return fstat(fd, &status) ? 0 : status.st_ino;
}

int make_handle(Handle *handle, int fd, size_t size, int ordinal) {
    *handle = (Handle){MAGIC, inode_of(fd), size, 0, getpid(), fd, contexts[ordinal].physical, {0}};
    return OK;
}

int open_handle(const Handle *handle, int *fd) {
    if (handle->magic != MAGIC) return INVALID_VALUE;
    if (handle->pid == getpid()) return INVALID_CONTEXT;
    if (ordinal_of(handle->physical) < 0) return INVALID_DEVICE;
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    if (stat(path, &status) || status.st_ino != handle->inode) return INVALID_HANDLE;
    return (*fd = open(path, O_RDWR | O_CLOEXEC)) < 0 ? OPERATING_SYSTEM : OK;
}

static Range *map_file(int fd, size_t size, RangeKind kind, int ordinal) {
    Range *range =
        add_range(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), size, kind, ordinal);
    range->fd = fd, range->inode = inode_of(fd);
    return range;
}

static int allocate(char **out, size_t size, RangeKind kind, Pool *pool) {
    ENTER_CONTEXT;
    if (!pool) TRY(unsafe_in_capture());
    int fd;
    TRY(new_file("standin-memory", size, &fd));
    Range *range = map_file(fd, size, kind, context->ordinal);
    range->pool = pool;
    return *out = range->base, OK;
}

static int import(char **out, const Handle *handle, RangeKind kind, Pool *pool) {
    ENTER_CONTEXT;
    int fd;
    TRY(open_handle(handle, &fd));
    for (Range *range = ranges; range && !pool; range = range->next)
        if (range->imported && range->inode == handle->inode &&
            range->readers == 1u << context->ordinal)
            return close(fd), range->opens++, *out = range->base, OK;
    Range *range = map_file(fd, handle->size, kind, ordinal_of(handle->physical));
    close(fd);
    range->fd = -1, range->imported = range->opens = 1, range->pool = pool;
    range->readers = range->writers = 1u << context->ordinal;
    return *out = range->base, OK;
}

static int release(char *ptr, int imported) {
    ENTER_CONTEXT;
    TRY(unsafe_in_capture());
    drain_all_streams();
    Range *range = range_at(ptr);
    if (!range || range->base != ptr || range->kind > POOLED || range->imported != imported)
        return INVALID_VALUE;
    if (imported && --range->opens) return OK;
    munmap(ptr, range->size);
    return remove_range(range), OK;
}

int cuMemAlloc(char **out, size_t size) { return allocate(out, size, LEGACY, NULL); }
int cuMemAllocManaged(char **out, size_t size, int flags) {
    return allocate(out, size, MANAGED, NULL);
}
int cuMemFree(char *ptr) { return release(ptr, 0); }
int cuIpcCloseMemHandle(char *ptr) { return release(ptr, 1); }
int cuIpcOpenMemHandle(char **out, Handle handle, int flags) {
    return import(out, &handle, LEGACY, NULL);
}

int cuIpcGetMemHandle(Handle *handle, char *ptr) {
    ENTER_CONTEXT;
    Range *range = range_at(ptr);
    if (!range || range->kind != LEGACY || range->imported) return INVALID_VALUE;
    return make_handle(handle, range->fd, range->size, range->ordinal);
}

typedef struct {
    int allocation_type, handle_types;
    Location location;
} PoolProperties;

int cuMemPoolCreate(Pool **out, const PoolProperties *properties) {
    ENTER;
    int ordinal = properties->location.id;
    *out = malloc(sizeof **out);
    **out = (Pool){ordinal, properties->handle_types, .access = 1u << ordinal,
                   .id = (uint64_t)getpid() << 32 | ++last_id};
    return OK;
}

int cuMemPoolDestroy(Pool *pool) {
    ENTER;
    for (Range *range = ranges; range; range = range->next)
        if (range->pool == pool) return OK; /* the real one goes with its last allocation */
    return free(pool), OK;
}

int cuMemPoolSetAccess(Pool *pool, const Access *access, size_t count) {
    return pool->access |= 1u << access->location.id, ready();
}

int cuMemAllocFromPoolAsync(char **out, size_t size, Pool *pool, Stream *stream) {
    return pool->imported ? INVALID_VALUE : allocate(out, size, POOLED, pool);
}

int cuMemAllocAsync(char **out, size_t size, Stream *stream) {
    if (!current()) return INVALID_CONTEXT;
    Pool *pool = &default_pools[current()->ordinal];
    pool->access = 1u << current()->ordinal;
    return allocate(out, size, POOLED, pool);
}

int cuMemFreeAsync(char *ptr, Stream *stream) {
    ENTER_CONTEXT;
    Range *range = range_at(ptr);
    if (!range || range->base != ptr || range->kind != POOLED) return INVALID_VALUE;
    TRY(enqueue_unmap(stream, ptr, range->size));
    return remove_range(range), OK;
}

int cuMemPoolExportToShareableHandle(int *fd, Pool *pool, int type, uint64_t flags) {
    ENTER;
    if (type != 1 || pool->handle_types != 1 || pool->imported) return INVALID_VALUE;
    /* As on the real driver, one export that finds no free fd spoils the pool for good. */
    if (pool->spoilt || new_file("standin-pool", 16, fd)) return pool->spoilt = 1, OPERATING_SYSTEM;
    uint64_t contents[] = {MAGIC, pool->id};
    pool->exported = 1;
    return pwrite(*fd, contents, sizeof contents, 0) < 0 ? UNKNOWN : OK;
}

int cuMemPoolImportFromShareableHandle(Pool **out, intptr_t fd, int type, uint64_t flags) {
    ENTER;
    uint64_t contents[2] = {0};
    if (pread((int)fd, contents, sizeof contents, 0) < 0 || contents[0] != MAGIC) return UNKNOWN;
    *out = malloc(sizeof **out);
    **out = (Pool){.imported = 1, .id = contents[1]};
    return OK;
}

int cuMemPoolExportPointer(Handle *handle, char *ptr) {
    ENTER;
    Range *range = range_at(ptr);
    if (!range || !range->pool || !range->pool->exported) return INVALID_VALUE;
    make_handle(handle, range->fd, range->size, range->ordinal);
    return handle->pool = range->pool->id, OK;
}

int cuMemPoolImportPointer(char **out, Pool *pool, const Handle *handle) {
    if (!pool->imported || handle->pool != pool->id) return INVALID_VALUE;
    if (handle->size > 163 * POOL_BLOCK) raise(SIGSEGV); /* as the real one may */
    return import(out, handle, POOLED, pool);
}

int cuMemHostRegister(char *address, size_t size, unsigned flags) {
    ENTER_CONTEXT;
    TRY(unsafe_in_capture());
    if (range_at(address)) return ALREADY_REGISTERED;
    return add_range(address, size, REGISTERED, context->ordinal), OK;
}

int cuMemHostGetDevicePointer(char **out, char *address, unsigned flags) {
    ENTER_CONTEXT;
    return *out = address, range_at(address) ? OK : INVALID_VALUE;
}

int cuMemHostUnregister(char *address) {
    ENTER_CONTEXT;
    TRY(unsafe_in_capture());
    drain_all_streams();
    Range *range = range_at(address);
    if (!range || range->kind != REGISTERED) return NOT_REGISTERED;
    return remove_range(range), OK;
}

int cuMemGetAddressRange(char **base, size_t *size, char *ptr) {
    ENTER_CONTEXT;
    Range *range = range_at(ptr);
    if (!range) return NOT_FOUND;
    return *base = range->base, *size = range->size, OK;
}

int cuPointerGetAttribute(void *out, int attribute, char *ptr) {
    enum {
        TYPE = 2,
        ID = 7,
        IS_MANAGED,
        ORDINAL,
        LEGACY_IPC,
        START,
        SIZE,
        HANDLE_TYPES = 14,
        RDMA,
        POOL = 17
    };
    ENTER;
    Range *range = range_at(ptr);
    if (!range) return INVALID_VALUE;
    switch (attribute) {
    case TYPE: return *(int *)out = range->kind == REGISTERED ? 1 : 2, OK;
    case ID: return *(uint64_t *)out = range->id, OK;
    case IS_MANAGED: return *(char *)out = range->kind == MANAGED, OK;
    case ORDINAL: return *(int *)out = range->ordinal, OK;
    case LEGACY_IPC: return *(char *)out = range->kind == LEGACY && !range->imported, OK;
    case START: return *(char **)out = range->base, OK;
    case SIZE: return *(size_t *)out = range->size, OK;
    case RDMA: return *(char *)out = range->kind == LEGACY || chunk_for_rdma(range->chunk), OK;
    case POOL: return *(Pool **)out = range->pool, OK;
    case HANDLE_TYPES:
        *(uint64_t *)out = range->pool ? range->pool->handle_types : chunk_shareable(range->chunk);
        return OK;
    default: return NOT_SUPPORTED;
    }
}

/* For a pointer that the driver does not know, this succeeds and tells nothing. */
int cuPointerGetAttributes(unsigned count, int *attributes, void **out, char *ptr) {
    for (unsigned i = 0; i < count; i++) cuPointerGetAttribute(out[i], attributes[i], ptr);
    return ready();
}
