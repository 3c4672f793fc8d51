/* Streams, events and capture. There are no IPC events: ROCm's are defective. */
#include "forward.h"

static int any_wait_pending(int only, void *stream) {
    int pending = 0;
    pthread_mutex_lock(&lock);
    for (Object *object = objects; object; object = object->next)
        for (struct Wait *wait = object->waits; wait; wait = wait->next)
            pending |= (!only || wait->stream == stream) &&
                       __atomic_load_n((uint64_t *)(object->base + wait->offset), __ATOMIC_SEQ_CST) < wait->value;
    pthread_mutex_unlock(&lock);
    return pending;
}

/* For a call that drains every stream, or `only` one. */
void await_waits(const char *hang, int only, void *stream) {
    const char *patience = getenv("FORWARD_HIP_PATIENCE_MS");
    for (int left = patience ? atoi(patience) : 20000; any_wait_pending(only, stream); left--) {
        if (left <= 0) crash(hang);
        usleep(1000);
    }
}

static void note_wait(Object *object, size_t offset, uint64_t value, void *stream) {
    pthread_mutex_lock(&lock);
    struct Wait *wait = object->waits;
    while (wait && (wait->offset != offset || wait->stream != stream)) wait = wait->next;
    if (!wait) {
        *(wait = malloc(sizeof *wait)) = (struct Wait){object->waits, offset, 0, stream};
        object->waits = wait;
    }
    if (wait->value < value) wait->value = value;
    pthread_mutex_unlock(&lock);
}

static void check_not_capturing(void *stream) {
    int status = 0;
    CUDA(cuStreamIsCapturing, stream, &status);
    if (status && version < VERSION(7, 15)) crash("run a stream operation now, instead of capturing it");
}

HIP(hipStreamWaitValue64, (void *stream, char *ptr, uint64_t value, unsigned flags, uint64_t mask), stream, ptr, value, flags, mask) {
    const char *packets = getenv("GPU_STREAMOPS_CP_WAIT");
    Object *object = object_at(ptr);
    if (!object || (packets && *packets == '1' && object->type != SIGNAL)) return INVALID_VALUE;
    if (flags) return NOT_SUPPORTED;
    if ((value & mask) != value) crash("hang: the mask hides the value");
    if (value >> 63) crash("compare unsigned, where CUDA compares signed");
    check_not_capturing(stream);
    if (object->host) note_wait(object, (size_t)(ptr - object->base), value, stream);
    return CUDA(cuStreamWaitValue64, stream, ptr, value, 0u);
}

HIP(hipStreamWriteValue64, (void *stream, char *ptr, uint64_t value, unsigned flags), stream, ptr, value, flags) {
    if (!object_at(ptr)) return INVALID_VALUE;
    check_not_capturing(stream);
    return CUDA(cuStreamWriteValue64, stream, ptr, value, 0u);
}

HIP(hipStreamCreateWithFlags, (void **out, unsigned flags), out, flags) { return CUDA(cuStreamCreate, out, flags); }

/* Unlike CUDA's, it waits for the stream. */
HIP(hipStreamDestroy, (void *stream), stream) {
    await_waits("hang in hipStreamDestroy", 1, stream);
    TRY(CUDA(cuStreamSynchronize, stream));
    return CUDA(cuStreamDestroy, stream);
}

HIP(hipStreamQuery, (void *stream), stream) { return CUDA(cuStreamQuery, stream); }
HIP(hipStreamSynchronize, (void *stream), stream) { return CUDA(cuStreamSynchronize, stream); }

HIP(hipMemcpyAsync, (char *dst, char *src, size_t size, int kind, void *stream), dst, src, size, kind, stream) {
    return kind == 4 ? CUDA(cuMemcpyAsync, dst, src, size, stream) : NOT_SUPPORTED;
}

HIP(hipEventCreateWithFlags, (void **out, unsigned flags), out, flags) {
    if (flags & 4) crash("complete an IPC event early, or break it at its 33rd record");
    return CUDA(cuEventCreate, out, flags);
}

HIP(hipEventRecord, (void *event, void *stream), event, stream) { return CUDA(cuEventRecord, event, stream); }
HIP(hipEventQuery, (void *event), event) { return CUDA(cuEventQuery, event); }
HIP(hipEventDestroy, (void *event), event) { return CUDA(cuEventDestroy, event); }

HIP(hipStreamWaitEvent, (void *stream, void *event, unsigned flags), stream, event, flags) {
    return CUDA(cuStreamWaitEvent, stream, event, flags);
}

HIP(hipStreamIsCapturing, (void *stream, int *status), stream, status) { return CUDA(cuStreamIsCapturing, stream, status); }
HIP(hipStreamBeginCapture, (void *stream, int mode), stream, mode) { return CUDA(cuStreamBeginCapture, stream, mode); }
HIP(hipStreamEndCapture, (void *stream, void **graph), stream, graph) { return CUDA(cuStreamEndCapture, stream, graph); }

int hipThreadExchangeStreamCaptureMode(int *mode) {
    return *mode < 0 || *mode > 2 ? INVALID_VALUE : CUDA(cuThreadExchangeStreamCaptureMode, mode);
}
