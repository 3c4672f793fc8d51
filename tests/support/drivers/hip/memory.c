/* Allocation, IPC handles, pools and pointer attributes. */
#include "forward.h"

Object *objects;
static uint32_t last_id;

Object *object_at(const void *ptr) {
    LOCK(lock);
    Object *object = objects;
    while (object && (size_t)((char *)ptr - object->base) >= object->size) object = object->next;
    return object;
}

Object *add_object(char *base, size_t size, Type type, int flags) {
    Object *object = malloc(sizeof *object);
    LOCK(lock);
    *object = (Object){objects, base, NULL, size, type, device, flags, 1, ++last_id};
    objects = object;
    return object;
}

/* The Object stays allocated, as another thread may be looking at it. */
void remove_object(Object *object) {
    LOCK(lock);
    Object **link = &objects;
    while (*link != object) link = &(*link)->next;
    *link = object->next;
}

static int allocate(char **out, size_t size, int flags) {
    TRY(CUDA(cuMemAlloc, out, size));
    return add_object(*out, size, DEVICE, flags), OK;
}

/* The value sits inside a larger signal in host memory, and starts at 1. */
static int allocate_signal(char **out) {
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TRY(CUDA(cuMemHostRegister, page, (size_t)4096, 3u));
    *(uint64_t *)(*out = page + 8) = 1;
    return add_object(*out, 8, SIGNAL, 2)->host = *out, OK;
}

HIP(hipMalloc, (char **out, size_t size), out, size) { return allocate(out, size, 0); }

HIP(hipExtMallocWithFlags, (char **out, size_t size, unsigned flags), out, size, flags) {
    if (flags > 3 || (flags == 2 && size != 8)) return INVALID_VALUE;
    return flags == 2 ? allocate_signal(out) : allocate(out, size, (int)flags);
}

HIP(hipMallocManaged, (char **out, size_t size, unsigned flags), out, size, flags) {
    TRY(CUDA(cuMemAllocManaged, out, size, flags));
    return add_object(*out, size, MANAGED, 0), OK;
}

static int release(Object *object, const char *call) {
    await_waits(call, 0);
    remove_object(object);
    if (object->type != SIGNAL) return CUDA(cuMemFree, object->base);
    TRY(CUDA(cuMemHostUnregister, object->base - 8));
    return munmap(object->base - 8, 4096), OK;
}

HIP(hipFree, (char *ptr), ptr) {
    Object *object = object_at(ptr);
    if (!object || object->base != ptr) return INVALID_VALUE;
    if (object->type != DEVICE && object->type != MANAGED && object->type != SIGNAL)
        return INVALID_VALUE;
    return release(object, "hang in hipFree");
}

HIP(hipIpcGetMemHandle, (Handle *handle, char *ptr), handle, ptr) {
    Object *object = object_at(ptr);
    if (object && object->type == MAPPED)
        crash("crash the kernel's driver: hipIpcGetMemHandle on VMM");
    if (!object || object->type != DEVICE) return INVALID_VALUE;
    return CUDA(cuIpcGetMemHandle, handle, object->base) ? INVALID_VALUE : OK;
}

/* It gives the allocation's base, whatever pointer the handle was made from. */
HIP(hipIpcOpenMemHandle, (char **out, Handle handle, unsigned flags), out, handle, flags) {
    if (flags != 1) return INVALID_VALUE;
    int error = CUDA(cuIpcOpenMemHandle, out, handle, 1u);
    if (error) return error == INVALID_CONTEXT ? error : INVALID_DEVICE_POINTER;
    Object *object = object_at(*out);
    if (object) return __atomic_add_fetch(&object->opens, 1, __ATOMIC_SEQ_CST), OK;
    char *base;
    size_t size;
    TRY(CUDA(cuMemGetAddressRange, &base, &size, *out));
    return add_object(base, size, OPENED, 0), OK;
}

HIP(hipIpcCloseMemHandle, (char *ptr), ptr) {
    Object *object = object_at(ptr);
    if (!object || object->type != OPENED) return INVALID_VALUE;
    await_waits("hang in hipIpcCloseMemHandle", 0);
    if (!__atomic_sub_fetch(&object->opens, 1, __ATOMIC_SEQ_CST)) remove_object(object);
    return CUDA(cuIpcCloseMemHandle, ptr);
}

/* A pool is a cache of ordinary allocations. */

HIP(hipMemPoolCreate, (void **out, const int *properties), out, properties) {
    if (properties[0] != 1 || properties[2] != 1) return INVALID_VALUE;
    return *out = malloc(1), OK;
}

static Object *take_cached(void *pool, size_t size) {
    LOCK(lock);
    Object *object = objects;
    while (object && !(object->pool == pool && object->cached && (!size || object->size == size)))
        object = object->next;
    if (object) object->cached = 0;
    return object;
}

HIP(hipMallocFromPoolAsync, (char **out, size_t size, void *pool, void *stream), out, size, pool,
    stream) {
    Object *object = take_cached(pool, size);
    if (object) return *out = object->base, OK;
    TRY(allocate(out, size, 0));
    return object_at(*out)->pool = pool, OK;
}

HIP(hipFreeAsync, (char *ptr, void *stream), ptr, stream) {
    Object *object = object_at(ptr);
    if (!object || !object->pool || object->cached) return INVALID_VALUE;
    return object->cached = 1, OK;
}

HIP(hipMemPoolTrimTo, (void *pool, size_t keep), pool, keep) {
    for (Object *object; (object = take_cached(pool, 0));)
        TRY(release(object, "hang in hipMemPoolTrimTo"));
    return OK;
}

HIP(hipMemPoolSetAccess, (void *pool, const void *access, size_t count), pool, access, count) {
    return pool && count == 1 ? OK : INVALID_VALUE;
}

HIP(hipMemPoolExportPointer, (Handle *handle, char *ptr), handle, ptr) {
    return hipIpcGetMemHandle_body(handle, ptr) ? OUT_OF_MEMORY : OK; /* ROCm's misleading code */
}

/* The device's address of registered memory need not be the host's, so here it never is. */
HIP(hipHostRegister, (char *host, size_t size, unsigned flags), host, size, flags) {
    char *alias = mremap(host, 0, size, MREMAP_MAYMOVE);
    if (alias == MAP_FAILED) return INVALID_VALUE;
    int error = CUDA(cuMemHostRegister, alias, size, 3u);
    if (error) return munmap(alias, size), error;
    return add_object(alias, size, REGISTERED, (int)flags)->host = host, OK;
}

static Object *registered(const char *host) {
    LOCK(lock);
    Object *object = objects;
    while (object && !(object->type == REGISTERED && object->host == host)) object = object->next;
    return object;
}

HIP(hipHostGetDevicePointer, (char **out, char *host, unsigned flags), out, host, flags) {
    Object *object = registered(host);
    return object && !flags ? (*out = object->base, OK) : INVALID_VALUE;
}

HIP(hipHostUnregister, (char *host), host) {
    Object *object = registered(host);
    if (!object) return NOT_REGISTERED;
    await_waits("hang in hipHostUnregister", 0);
    remove_object(object);
    TRY(CUDA(cuMemHostUnregister, object->base));
    return munmap(object->base, object->size), OK;
}

HIP(hipMemGetAddressRange, (char **base, size_t *size, char *ptr), base, size, ptr) {
    Object *object = object_at(ptr);
    if (!object) return NOT_FOUND;
    return *base = object->type == REGISTERED ? NULL : object->base, *size = object->size, OK;
}

typedef struct {
    int type, device;
    char *device_pointer, *host_pointer;
    int managed, flags;
} Attributes;

/* Pool, virtual and imported memory all look like plain device memory. */
HIP(hipPointerGetAttributes, (Attributes *out, char *ptr), out, ptr) {
    if (!ptr) return INVALID_VALUE;
    Object *object = object_at(ptr);
    if (!object) return *out = (Attributes){0, -2}, OK;
    int type = object->type == MANAGED ? 3 : object->host ? 1 : 2;
    char *host = object->host ? object->host + (ptr - object->base) : NULL;
    return *out = (Attributes){type, object->device, ptr, host, type == 3, object->flags}, OK;
}

HIP(hipPointerGetAttribute, (void *out, int attribute, char *ptr), out, attribute, ptr) {
    enum { BUFFER_ID = 7, LEGACY_IPC = 10 };
    Object *object = object_at(ptr);
    if (!object) return INVALID_VALUE;
    if (attribute == BUFFER_ID) return *(uint32_t *)out = object->id, OK;
    if (attribute != LEGACY_IPC || version < VERSION(7, 11)) return NOT_SUPPORTED;
    return *(char *)out = object->type != MAPPED, OK;
}
