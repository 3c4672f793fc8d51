/* Virtual memory management. */
#include "standin.h"

#include <fcntl.h>
#include <sys/stat.h>

typedef struct Chunk {
    int fd, ordinal, references, shareable; /* the last is a mask of handle types */
    size_t size;
    int for_rdma;
} Chunk;

typedef struct {
    int type, handle_types;
    Location location;
    void *unused;
    unsigned char compression, for_rdma;
} Properties;

size_t standin_granularity = GRANULARITY; /* the forwarding libamdhip64 lowers it to ROCm's */

int chunk_shareable(const Chunk *chunk) { return chunk ? chunk->shareable : 0; }
int chunk_for_rdma(const Chunk *chunk) { return chunk && chunk->for_rdma; }

static void drop(Chunk *chunk) {
    if (--chunk->references) return;
    if (chunk->fd >= 0) close(chunk->fd);
    free(chunk);
}

static int keep(Chunk **out, Chunk chunk) { return *(*out = malloc(sizeof chunk)) = chunk, OK; }

int cuMemGetAllocationGranularity(size_t *out, const Properties *properties, int option) {
    return *out = GRANULARITY, ready();
}

int cuMemCreate(Chunk **out, size_t size, const Properties *properties, uint64_t flags) {
    ENTER;
    int fd, ordinal = properties->location.id;
    char name[32];
    if (size % standin_granularity) return INVALID_VALUE;
    snprintf(name, sizeof name, "standin-chunk-%d", contexts[ordinal].physical);
    TRY(new_file(name, size, &fd));
    return keep(out, (Chunk){fd, ordinal, 1, properties->handle_types, size, properties->for_rdma});
}

int cuMemRelease(Chunk *chunk) {
    ENTER;
    return drop(chunk), OK;
}

int cuMemExportToShareableHandle(int *fd, Chunk *chunk, int type, uint64_t flags) {
    ENTER;
    if (type != 1 || !(chunk->shareable & 1)) return INVALID_VALUE;
    return (*fd = fcntl(chunk->fd, F_DUPFD_CLOEXEC, 0)) < 0 ? OPERATING_SYSTEM : OK;
}

int cuMemImportFromShareableHandle(Chunk **out, intptr_t fd, int type) {
    ENTER;
    char path[64], target[128] = "";
    int physical;
    struct stat status;
    snprintf(path, sizeof path, "/proc/self/fd/%d", (int)fd);
    if (readlink(path, target, sizeof target - 1) < 0 || fstat((int)fd, &status) ||
        sscanf(target, "/memfd:standin-chunk-%d", &physical) != 1)
        return UNKNOWN;
    if (ordinal_of(physical) < 0) return INVALID_DEVICE;
    int own = fcntl((int)fd, F_DUPFD_CLOEXEC, 0);
    if (own < 0) return OPERATING_SYSTEM;
    return keep(out, (Chunk){own, ordinal_of(physical), 1, 0, (size_t)status.st_size});
}

int cuMemRetainAllocationHandle(Chunk **out, char *ptr) {
    ENTER;
    Range *range = range_at(ptr);
    if (!range || !range->chunk) return INVALID_VALUE;
    return range->chunk->references++, *out = range->chunk, OK;
}

int cuMemAddressReserve(char **out, size_t size, size_t alignment, char *hint, uint64_t flags) {
    if (!size || size % standin_granularity) return INVALID_VALUE;
    *out = mmap(hint, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *out == MAP_FAILED ? OUT_OF_MEMORY : ready();
}

int cuMemAddressFree(char *ptr, size_t size) {
    ENTER;
    return range_at(ptr) || munmap(ptr, size) ? INVALID_VALUE : OK;
}

int cuMemMap(char *ptr, size_t size, size_t offset, Chunk *chunk, uint64_t flags) {
    ENTER;
    if (offset || size != chunk->size) return NOT_SUPPORTED;
    if (range_at(ptr) || mmap(ptr, size, PROT_NONE, MAP_SHARED | MAP_FIXED, chunk->fd, 0) != ptr)
        return INVALID_VALUE;
    chunk->references++;
    return add_range(ptr, size, MAPPED, chunk->ordinal)->chunk = chunk, OK;
}

/* Like the real one, it does not wait for work in flight; that work then faults. */
int cuMemUnmap(char *ptr, size_t size) {
    ENTER;
    Range *range = range_at(ptr);
    if (!range || !range->chunk || range->base != ptr || range->size != size) return INVALID_VALUE;
    mmap(ptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    drop(range->chunk);
    return remove_range(range), OK;
}

int cuMemSetAccess(char *ptr, size_t size, const Access *access, size_t count) {
    ENTER;
    Range *range = range_at(ptr);
    if (!range || !range->chunk || range->base != ptr || range->size != size) return INVALID_VALUE;
    range->readers |= 1u << access->location.id;
    if (access->flags == 3) range->writers |= 1u << access->location.id;
    return mprotect(ptr, size, PROT_READ | (range->writers ? PROT_WRITE : 0)) ? UNKNOWN : OK;
}
