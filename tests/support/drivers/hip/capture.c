/* Graph capture, and events, which ROCm ties to it.
 * There are no IPC events: ROCm's are defective. */
#include "forward.h"

typedef struct Capture {
    struct Capture *next;
    void *stream, *begun; /* an event behind the work that the stream had by then */
    int mode;
} Capture;

typedef struct {
    void *event, *stream; /* where it was last recorded */
    int captured;
} Event;

static pthread_mutex_t capture_lock = PTHREAD_MUTEX_INITIALIZER;
static Capture *captures;

static Capture **capture_of(void *stream) {
    Capture **link = &captures;
    while (*link && (*link)->stream != stream) link = &(*link)->next;
    return link;
}

static void invalidate(Capture *capture) { CUDA(cuStreamQuery, capture->stream); }

int is_capturing(void *stream) {
    LOCK(capture_lock);
    return *capture_of(stream) != NULL;
}

HIP(hipStreamIsCapturing, (void *stream, int *status), stream, status) {
    return CUDA(cuStreamIsCapturing, stream, status);
}

HIP(hipStreamBeginCapture, (void *stream, int mode), stream, mode) {
    LOCK(capture_lock);
    Capture capture = {captures, stream, NULL, mode};
    TRY(CUDA(cuEventCreate, &capture.begun, 2u));
    TRY(CUDA(cuEventRecord, capture.begun, stream));
    TRY(CUDA(cuStreamBeginCapture, stream, mode));
    return *(captures = malloc(sizeof capture)) = capture, OK;
}

HIP(hipStreamEndCapture, (void *stream, void **graph), stream, graph) {
    LOCK(capture_lock);
    Capture **link = capture_of(stream);
    if (*link) *link = (*link)->next;
    return CUDA(cuStreamEndCapture, stream, graph);
}

int hipThreadExchangeStreamCaptureMode(int *mode) {
    return *mode < 0 || *mode > RELAXED ? INVALID_VALUE
                                        : CUDA(cuThreadExchangeStreamCaptureMode, mode);
}

/* Before 7.15 a write ignores a capture, and follows the work that the stream really has. */
int write_beside_capture(void *stream, char *ptr, uint64_t value) {
    LOCK(capture_lock);
    Capture *capture = *capture_of(stream);
    if (!capture) return CUDA(cuStreamWriteValue64, stream, ptr, value, 0u);
    TRY(CUDA(cuStreamCreate, &stream, 1u));
    TRY(CUDA(cuStreamWaitEvent, stream, capture->begun, 0u));
    TRY(CUDA(cuStreamWriteValue64, stream, ptr, value, 0u));
    return CUDA(cuStreamDestroy, stream);
}

HIP(hipEventCreateWithFlags, (Event **out, unsigned flags), out, flags) {
    if (flags & 4) crash("complete an IPC event early, or break it at its 33rd record");
    *out = calloc(1, sizeof **out);
    return CUDA(cuEventCreate, &(*out)->event, flags);
}

HIP(hipEventDestroy, (Event *event), event) {
    TRY(CUDA(cuEventDestroy, event->event));
    return free(event), OK;
}

HIP(hipEventRecord, (Event *event, void *stream), event, stream) {
    LOCK(capture_lock);
    event->stream = stream, event->captured = *capture_of(stream) != NULL;
    return CUDA(cuEventRecord, event->event, stream);
}

/* 6.x ruins a capture on the event's stream, however old the record. 7.0 to 7.2 also ruin every
 * global capture, in whatever mode the calling thread is. */
HIP(hipEventQuery, (Event *event), event) {
    LOCK(capture_lock);
    Capture *own = *capture_of(event->stream);
    if (version >= VERSION(7, 11)) return CUDA(cuEventQuery, event->event);
    if (own) return invalidate(own), CAPTURED_EVENT;
    int error = OK, mode = RELAXED;
    for (Capture *other = captures; other && version >= VERSION(7, 0); other = other->next)
        if (other->mode == GLOBAL) invalidate(other), error = CAPTURE_UNSUPPORTED;
    CUDA(cuThreadExchangeStreamCaptureMode, &mode);
    if (!error) error = CUDA(cuEventQuery, event->event);
    return CUDA(cuThreadExchangeStreamCaptureMode, &mode), error;
}

HIP(hipStreamWaitEvent, (void *stream, Event *event, unsigned flags), stream, event, flags) {
    if (!event->captured && is_capturing(event->stream)) return CAPTURE_ISOLATION;
    return CUDA(cuStreamWaitEvent, stream, event->event, flags);
}
