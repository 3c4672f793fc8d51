/* Virtual memory management. Its structs are laid out as CUDA's.
 *
 * Only the stand-in libcuda can back a chunk that is not a multiple of 2 MiB. */
#include "forward.h"

#include <fcntl.h>

typedef struct {
    void *chunk;
    int own_fd; /* 7.14 exports this one fd every time, and closes it with the chunk */
} Chunk;

/* The sizes of its parts in the order of their mapping. A map that failed leaves its part too. */
typedef struct Reservation {
    struct Reservation *next;
    char *base;
    size_t size, parts, *sizes;
} Reservation;

static Reservation *reservations;

static Reservation **reservation_at(const char *ptr) {
    Reservation **link = &reservations;
    while (*link && (size_t)(ptr - (*link)->base) >= (*link)->size) link = &(*link)->next;
    return link;
}

static int wrap(Chunk **out, void *chunk) {
    return *(*out = malloc(sizeof **out)) = (Chunk){chunk, -1}, OK;
}

HIP(hipMemGetAllocationGranularity, (size_t *out, void *properties, int option), out, properties,
    option) {
    return *out = GRANULARITY, OK;
}

HIP(hipMemCreate, (Chunk **out, size_t size, void *properties, uint64_t flags), out, size,
    properties, flags) {
    void *chunk;
    TRY(CUDA(cuMemCreate, &chunk, size, properties, flags));
    return wrap(out, chunk);
}

HIP(hipMemRelease, (Chunk *chunk), chunk) {
    if (chunk->own_fd >= 0 && close(chunk->own_fd))
        crash("close an fd that its caller has closed already");
    TRY(CUDA(cuMemRelease, chunk->chunk));
    return free(chunk), OK;
}

HIP(hipMemExportToShareableHandle, (int *fd, Chunk *chunk, int type, uint64_t flags), fd, chunk,
    type, flags) {
    if (version < VERSION(6, 2)) return NOT_SUPPORTED;
    if (chunk->own_fd >= 0) return *fd = chunk->own_fd, OK;
    if (CUDA(cuMemExportToShareableHandle, fd, chunk->chunk, type, flags)) return INVALID_VALUE;
    if (version == VERSION(7, 14)) chunk->own_fd = *fd;
    return OK;
}

HIP(hipMemImportFromShareableHandle, (Chunk **out, intptr_t handle, int type), out, handle, type) {
    if (version < VERSION(6, 2)) return NOT_SUPPORTED;
    int is_fd = handle < 1 << 20;
    if (version < VERSION(7, 1) && is_fd) crash("segfault: before 7.1 the fd goes by pointer");
    if (version >= VERSION(7, 1) && !is_fd) return INVALID_VALUE;
    intptr_t fd = is_fd ? handle : *(int *)handle;
    void *chunk;
    return CUDA(cuMemImportFromShareableHandle, &chunk, fd, type) ? INVALID_VALUE
                                                                  : wrap(out, chunk);
}

HIP(hipMemRetainAllocationHandle, (Chunk **out, char *ptr), out, ptr) {
    Object *object = object_at(ptr);
    void *chunk;
    if (object && object->type != MAPPED && version < VERSION(7, 14))
        crash("segfault: hipMemRetainAllocationHandle on memory that is not virtual");
    TRY(CUDA(cuMemRetainAllocationHandle, &chunk, ptr));
    if (version < VERSION(7, 12)) TRY(CUDA(cuMemRelease, chunk)); /* it took no reference */
    return wrap(out, chunk);
}

HIP(hipMemAddressReserve, (char **out, size_t size, size_t alignment, char *hint, uint64_t flags),
    out, size, alignment, hint, flags) {
    TRY(CUDA(cuMemAddressReserve, out, size, alignment, hint, flags));
    Reservation *made = malloc(sizeof *made);
    LOCK(lock);
    *made = (Reservation){reservations, *out, size}, reservations = made;
    return OK;
}

HIP(hipMemAddressFree, (char *ptr, size_t size), ptr, size) {
    pthread_mutex_lock(&lock);
    Reservation **link = reservation_at(ptr), *found = *link;
    if (found) *link = found->next;
    pthread_mutex_unlock(&lock);
    if (!found) crash("segfault: hipMemAddressFree of what is not reserved");
    size = found->size; /* whatever it is told */
    free(found->sizes), free(found);
    return CUDA(cuMemAddressFree, ptr, size);
}

/* Mapping runs on the null stream, needs an fd for a moment, and reports success even if it
 * failed. */
HIP(hipMemMap, (char *ptr, size_t size, size_t offset, Chunk *chunk, uint64_t flags), ptr, size,
    offset, chunk, flags) {
    if (!ptr || !chunk || !size || offset || flags) return INVALID_VALUE;
    await_waits("hang in hipMemMap", 1);
    pthread_mutex_lock(&lock);
    Reservation *range = *reservation_at(ptr);
    if (range)
        (range->sizes = realloc(range->sizes, (range->parts + 1) * sizeof size))[range->parts] =
            size,
                                                                          range->parts++;
    pthread_mutex_unlock(&lock);
    const int spare = open("/", O_PATH | O_CLOEXEC);
    if (spare >= 0 && !close(spare) && !CUDA(cuMemMap, ptr, size, offset, chunk->chunk, flags))
        add_object(ptr, size, MAPPED, 0);
    return OK;
}

HIP(hipMemUnmap, (char *ptr, size_t size), ptr, size) {
    Object *object = object_at(ptr);
    if (!object) crash("segfault: hipMemUnmap of what is not mapped");
    await_waits("hang in hipMemUnmap", 1);
    remove_object(object);
    pthread_mutex_lock(&lock);
    Reservation *range = *reservation_at(ptr);
    size_t part = range->parts - 1;
    while (part && range->sizes[part] != size) part--;
    memmove(range->sizes + part, range->sizes + part + 1, (--range->parts - part) * sizeof size);
    pthread_mutex_unlock(&lock);
    return CUDA(cuMemUnmap, ptr, size);
}

/* 7.0 to 7.2 want `size` to be that of the reservation's first few parts, wherever `ptr` is. */
static int size_passes(const char *ptr, size_t size) {
    size_t sum = 0;
    if (version < VERSION(7, 0) || version >= VERSION(7, 11)) return 1;
    LOCK(lock);
    const Reservation *range = *reservation_at(ptr);
    for (size_t part = 0; range && part < range->parts && sum < size; part++)
        sum += range->sizes[part];
    return sum == size;
}

/* A chunk that has this access already is left alone. Any other is unmapped and mapped again. */
HIP(hipMemSetAccess, (char *ptr, size_t size, const int *access, size_t count), ptr, size, access,
    count) {
    if (!size_passes(ptr, size)) return INVALID_VALUE;
    for (char *at = ptr; at < ptr + size;) {
        Object *object = object_at(at);
        if (!object || object->type != MAPPED || object->base != at) return INVALID_VALUE;
        if (object->access && object->access != access[2] && object->size < size)
            crash("fault a running kernel: it changes the access to a chunk that is in use");
        if (object->access != access[2]) TRY(CUDA(cuMemSetAccess, at, object->size, access, count));
        object->access = access[2], at += object->size;
    }
    return OK;
}

/* It asks about the allocation's first byte, and the one just past a mapping passes for part of
 * it. */
HIP(hipMemGetAccess, (uint64_t *flags, void *location, char *ptr), flags, location, ptr) {
    Object *object = object_at(ptr);
    if (object && object->type != MAPPED) object = object_at(object->base - 1);
    if (!object || object->type != MAPPED) return INVALID_VALUE;
    return *flags = (uint64_t)object->access, OK;
}
