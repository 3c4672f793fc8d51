/* Virtual memory management. Its structs are laid out as CUDA's. */
#include "forward.h"

HIP(hipMemGetAllocationGranularity, (size_t *out, void *properties, int option), out, properties, option) {
    return CUDA(cuMemGetAllocationGranularity, out, properties, option);
}

HIP(hipMemCreate, (void **out, size_t size, void *properties, uint64_t flags), out, size, properties, flags) {
    return CUDA(cuMemCreate, out, size, properties, flags);
}

HIP(hipMemRelease, (void *chunk), chunk) { return CUDA(cuMemRelease, chunk); }

HIP(hipMemExportToShareableHandle, (int *fd, void *chunk, int type, uint64_t flags), fd, chunk, type, flags) {
    if (version < VERSION(6, 2)) return NOT_SUPPORTED;
    return CUDA(cuMemExportToShareableHandle, fd, chunk, type, flags) ? INVALID_VALUE : OK;
}

HIP(hipMemImportFromShareableHandle, (void **out, intptr_t handle, int type), out, handle, type) {
    if (version < VERSION(6, 2)) return NOT_SUPPORTED;
    int is_fd = handle < 1 << 20;
    if (version < VERSION(7, 1) && is_fd) crash("segfault: before 7.1 the fd goes by pointer");
    if (version >= VERSION(7, 1) && !is_fd) return INVALID_VALUE;
    intptr_t fd = is_fd ? handle : *(int *)handle;
    return CUDA(cuMemImportFromShareableHandle, out, fd, type) ? INVALID_VALUE : OK;
}

HIP(hipMemRetainAllocationHandle, (void **out, char *ptr), out, ptr) {
    Object *object = object_at(ptr);
    if (object && object->type != MAPPED && version < VERSION(7, 14))
        crash("segfault: hipMemRetainAllocationHandle on memory that is not virtual");
    TRY(CUDA(cuMemRetainAllocationHandle, out, ptr));
    return version < VERSION(7, 12) ? CUDA(cuMemRelease, *out) : OK; /* it took no reference */
}

HIP(hipMemAddressReserve, (char **out, size_t size, size_t alignment, char *hint, uint64_t flags), out, size, alignment, hint, flags) {
    return CUDA(cuMemAddressReserve, out, size, alignment, hint, flags);
}

HIP(hipMemAddressFree, (char *ptr, size_t size), ptr, size) { return CUDA(cuMemAddressFree, ptr, size); }

/* Mapping runs on the null stream, and reports success even if it failed. */
HIP(hipMemMap, (char *ptr, size_t size, size_t offset, void *chunk, uint64_t flags), ptr, size, offset, chunk, flags) {
    if (!ptr || !chunk || !size || offset || flags) return INVALID_VALUE;
    await_waits("hang in hipMemMap", 1, NULL);
    if (!CUDA(cuMemMap, ptr, size, offset, chunk, flags)) add_object(ptr, size, MAPPED, 0);
    return OK;
}

HIP(hipMemUnmap, (char *ptr, size_t size), ptr, size) {
    Object *object = object_at(ptr);
    if (!object) crash("segfault: hipMemUnmap of what is not mapped");
    await_waits("hang in hipMemUnmap", 1, NULL);
    remove_object(object);
    return CUDA(cuMemUnmap, ptr, size);
}

HIP(hipMemSetAccess, (char *ptr, size_t size, void *access, size_t count), ptr, size, access, count) {
    Object *object = object_at(ptr);
    if (!object || object->base != ptr || object->size != size) return INVALID_VALUE;
    return CUDA(cuMemSetAccess, ptr, size, access, count);
}

/* The byte just past a mapping passes for part of it. */
HIP(hipMemGetAccess, (uint64_t *flags, void *location, char *ptr), flags, location, ptr) {
    Object *at = object_at(ptr), *before = object_at(ptr - 1);
    int mapped = (at && at->type == MAPPED) || (before && before->type == MAPPED);
    return *flags = 3, mapped ? OK : INVALID_VALUE;
}
