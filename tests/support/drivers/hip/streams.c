/* Streams, and the work that goes on them. */
#include "forward.h"

static int any_wait_pending(int blocking_only) {
    int pending = 0;
    LOCK(lock);
    for (Object *object = objects; object; object = object->next)
        for (struct Wait *wait = object->waits; wait; wait = wait->next)
            pending |= (!blocking_only || wait->blocking) &&
                       __atomic_load_n((uint64_t *)(object->base + wait->offset),
                                       __ATOMIC_SEQ_CST) < wait->value;
    return pending;
}

/* For a call that drains every stream, or the null stream and so the blocking ones. */
void await_waits(const char *hang, int blocking_only) {
    const char *patience = getenv("FORWARD_HIP_PATIENCE_MS");
    for (int left = patience ? atoi(patience) : 20000; any_wait_pending(blocking_only); left--) {
        if (left <= 0) crash(hang);
        usleep(1000);
    }
}

static void note_wait(Object *object, size_t offset, uint64_t value, void *stream) {
    unsigned non_blocking = 0;
    if ((uintptr_t)stream > 2) CUDA(cuStreamGetFlags, stream, &non_blocking);
    LOCK(lock);
    struct Wait *wait = object->waits;
    while (wait && (wait->offset != offset || wait->stream != stream)) wait = wait->next;
    if (!wait) {
        *(wait = malloc(sizeof *wait)) = (struct Wait){object->waits, offset, 0, stream};
        object->waits = wait;
    }
    wait->blocking = !non_blocking;
    if (wait->value < value) wait->value = value;
}

HIP(hipStreamWaitValue64, (void *stream, char *ptr, uint64_t value, unsigned flags, uint64_t mask),
    stream, ptr, value, flags, mask) {
    const char *packets = getenv("GPU_STREAMOPS_CP_WAIT");
    Object *object = object_at(ptr);
    if (!object || (packets && *packets == '1' && object->type != SIGNAL)) return INVALID_VALUE;
    if (flags) return NOT_SUPPORTED;
    if ((value & mask) != value) crash("hang: the mask hides the value");
    if (value >> 63) crash("compare unsigned, where CUDA compares signed");
    if (version < VERSION(7, 15) && is_capturing(stream))
        crash("wait now, instead of capturing the wait");
    /* A captured wait holds up nothing yet, and asking CUDA for its stream's flags ruins the
     * capture. */
    if (object->host && !is_capturing(stream))
        note_wait(object, (size_t)(ptr - object->base), value, stream);
    return CUDA(cuStreamWaitValue64, stream, ptr, value, 0u);
}

HIP(hipStreamWriteValue64, (void *stream, char *ptr, uint64_t value, unsigned flags), stream, ptr,
    value, flags) {
    if (!object_at(ptr)) return INVALID_VALUE;
    if (version < VERSION(7, 15)) return write_beside_capture(stream, ptr, value);
    return CUDA(cuStreamWriteValue64, stream, ptr, value, 0u);
}

HIP(hipStreamCreateWithFlags, (void **out, unsigned flags), out, flags) {
    return CUDA(cuStreamCreate, out, flags);
}

HIP(hipStreamGetFlags, (void *stream, unsigned *flags), stream, flags) {
    return stream ? CUDA(cuStreamGetFlags, stream, flags) : INVALID_VALUE;
}

/* It waits for a marker, on a hardware queue that any waiting stream may share. */
HIP(hipStreamDestroy, (void *stream), stream) {
    await_waits("hang in hipStreamDestroy", 0);
    TRY(CUDA(cuStreamSynchronize, stream));
    return CUDA(cuStreamDestroy, stream);
}

/* Asked of the null stream, it enqueues a marker there, behind every busy blocking stream. */
HIP(hipStreamQuery, (void *stream), stream) {
    void *marker;
    int answer = CUDA(cuStreamQuery, stream);
    if (stream || answer != NOT_READY) return answer;
    TRY(CUDA(cuEventCreate, &marker, 2u));
    CUDA(cuEventRecord, marker, stream);
    return CUDA(cuEventDestroy, marker), answer;
}

HIP(hipStreamSynchronize, (void *stream), stream) { return CUDA(cuStreamSynchronize, stream); }

HIP(hipMemcpyAsync, (char *dst, char *src, size_t size, int kind, void *stream), dst, src, size,
    kind, stream) {
    return kind == 4 ? CUDA(cuMemcpyAsync, dst, src, size, stream) : NOT_SUPPORTED;
}

/* Its code objects are PTX, from the libhiprtc beside it. */
HIP(hipModuleLoadData, (void **out, const char *image), out, image) {
    return CUDA(cuModuleLoadData, out, image);
}
HIP(hipModuleGetFunction, (void **out, void *module, const char *name), out, module, name) {
    return CUDA(cuModuleGetFunction, out, module, name);
}

HIP(hipModuleLaunchKernel,
    (void *kernel, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
     unsigned shared, void *stream, void **arguments, void **extra),
    kernel, x, y, z, tx, ty, tz, shared, stream, arguments, extra) {
    if (getenv("FORWARD_HIP_IDLE_KERNELS")) return OK;
    return CUDA(cuLaunchKernel, kernel, x, y, z, tx, ty, tz, shared, stream, arguments, extra);
}
