/* A libamdhip64 that forwards to whichever libcuda is loaded, and behaves as ROCm does. Where
 * ROCm would crash, hang or silently do the wrong thing, it aborts with a message.
 *
 * FORWARD_HIP_VERSION is the runtime's version, as "6.4". With FORWARD_HIP_IDLE_KERNELS, a kernel
 * does nothing. GPU_STREAMOPS_CP_WAIT and HIP_VISIBLE_DEVICES mean what they do to ROCm. */
#ifndef FORWARD_H
#define FORWARD_H

#include "../common.h"

typedef enum { DEVICE, OPENED, MAPPED, MANAGED, REGISTERED, SIGNAL } Type;

typedef struct Object {
    struct Object *next;
    char *base, *host;
    size_t size;
    Type type;
    int device, flags, opens;
    uint32_t id;
    void *pool;
    int cached; /* freed to its pool */
    int access; /* of a mapping */
    /* The latest wait on each word of it, for telling a hang from a slow stream. */
    struct Wait {
        struct Wait *next;
        size_t offset;
        uint64_t value;
        void *stream;
        int blocking;
    } *waits;
} Object;

typedef struct {
    char bytes[64];
} Handle;

extern pthread_mutex_t lock;
extern Object *objects;
extern int version;
extern __thread int device;

void *cuda_function(const char *name);
int enter(void);
int leave(int error);
void *context_of(int ordinal);
_Noreturn void crash(const char *what);
Object *object_at(const void *ptr);
Object *add_object(char *base, size_t size, Type type, int flags);
void remove_object(Object *object);
void await_waits(const char *call, int blocking_only);
int is_capturing(void *stream);
int write_beside_capture(void *stream, char *ptr, uint64_t value);

/* Calls CUDA through a pointer with no prototype, so every argument must have its exact type. */
#define CUDA(name, ...)                                                                            \
    ({                                                                                             \
        static int (*function_)();                                                                 \
        if (!function_) function_ = cuda_function(#name);                                          \
        function_(__VA_ARGS__);                                                                    \
    })

/* Defines a HIP call. Its body runs in the current device's context, and returns an error. */
#define HIP(name, parameters, ...)                                                                 \
    static int name##_body parameters;                                                             \
    int name parameters {                                                                          \
        int error = enter();                                                                       \
        return error ? error : leave(name##_body(__VA_ARGS__));                                    \
    }                                                                                              \
    static int name##_body parameters

#define GRANULARITY 4096
#define VERSION(major, minor) ((major) * 10000000 + (minor) * 100000)

#endif
