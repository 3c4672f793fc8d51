/* Initialisation, devices and contexts. */
#include "standin.h"

#include <dlfcn.h>

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
Context contexts[DEVICES];
int visible;
_Atomic int fault;

static pid_t initialised_in;
static __thread Context *stack[32];
static __thread int depth;

int ready(void) { return initialised_in == getpid() ? OK : NOT_INITIALIZED; }
Context *current(void) { return depth ? stack[depth - 1] : NULL; }

Context *family(Context *context) { return context->green ? &contexts[context->ordinal] : context; }

int ordinal_of(int physical) {
    for (int i = 0; i < visible; i++)
        if (contexts[i].physical == physical) return i;
    return -1;
}

static int check_device(int device) {
    TRY(ready());
    return device >= 0 && device < visible ? OK : INVALID_DEVICE;
}

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    Dl_info self;
    dladdr(&initialised_in, &self);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    enum { PER_THREAD_DEFAULT_STREAM = 2 };
    const int second =
        !strcmp(name, "cuGetProcAddress") || (!strcmp(name, "cuDeviceGetUuid") && version >= 11040);
    char variant[128];
    snprintf(variant, sizeof variant, "%s%s", name,
             second                              ? "_v2"
             : flags & PER_THREAD_DEFAULT_STREAM ? "_ptsz"
                                                 : "");
    *out = dlsym(library, variant) ?: dlsym(library, name);
    if (status) *status = !*out;
    return OK;
}

int cuDriverGetVersion(int *version) { return *version = 13000, OK; }

int cuInit(unsigned flags) {
    if (initialised_in) return ready();
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    visible = 0;
    for (list = list ? list : "0,1"; *list >= '0' && *list < '0' + DEVICES && visible < DEVICES;) {
        contexts[visible] = (Context){.ordinal = visible, .physical = *list - '0'};
        visible++;
        list += list[1] == ',' ? 2 : 1;
    }
    if (!visible) return NO_DEVICE;
    initialised_in = getpid();
    return OK;
}

int cuDeviceGetCount(int *count) { return *count = visible, ready(); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, check_device(ordinal); }

int cuDeviceGetName(char *name, int length, int device) {
    snprintf(name, (size_t)length, "Stand-in GPU");
    return check_device(device);
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    TRY(check_device(device));
    for (int i = 0; i < 16; i++) uuid[i] = (unsigned char)(i * (contexts[device].physical + 3));
    return OK;
}

/* The devices are MIG instances of one GPU, and the first form of the call gives that GPU's. */
int cuDeviceGetUuid(unsigned char *uuid, int device) {
    return memset(uuid, 1, 16), check_device(device);
}

int cuDeviceGetPCIBusId(char *id, int length, int device) {
    TRY(check_device(device));
    snprintf(id, (size_t)length, "0000:%02x:00.0", 0x10 + contexts[device].physical);
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MANAGED_MEMORY = 83, HOST_REGISTER = 99, VIRTUAL_MEMORY = 102, POSIX_FD = 103 };
    enum { RDMA_WITH_VMM = 110, POOL_HANDLE_TYPES = 119, STREAM_OPS_64 = 122, IPC_EVENTS = 125 };
    enum { MPS_ENABLED = 133 };
    const char *lacks = getenv("STANDIN_LACKS_ATTRIBUTE");
    *value = attribute == MANAGED_MEMORY || attribute == VIRTUAL_MEMORY || attribute == POSIX_FD ||
             attribute == POOL_HANDLE_TYPES || attribute == HOST_REGISTER ||
             attribute == RDMA_WITH_VMM || attribute == STREAM_OPS_64 || attribute == IPC_EVENTS;
    if (attribute == MPS_ENABLED) *value = getenv("STANDIN_MPS") != NULL;
    if (lacks && atoi(lacks) == attribute) *value = 0;
    return check_device(device);
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    TRY(check_device(peer));
    *can = device != peer && !getenv("STANDIN_NO_PEER_ACCESS");
    return check_device(device);
}

int cuDevicePrimaryCtxRetain(Context **out, int device) {
    TRY(check_device(device));
    contexts[device].active = 1;
    return *out = &contexts[device], OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    TRY(check_device(device));
    return *flags = 0, *active = contexts[device].active, OK;
}

int cuCtxGetCurrent(Context **out) { return *out = current(), ready(); }

/* The real driver frees a destroyed context once it is on no thread's stack. */
int cuCtxPushCurrent(Context *context) {
    if (!context->threads++ && context->destroyed) {
        fputs("stand-in libcuda: a context was used after it was destroyed\n", stderr);
        abort();
    }
    return stack[depth++] = context, ready();
}

int cuCtxPopCurrent(Context **out) {
    if (!depth) return INVALID_CONTEXT;
    stack[--depth]->threads--;
    if (out) *out = stack[depth];
    return OK;
}

int cuCtxSetCurrent(Context *context) {
    cuCtxPopCurrent(NULL);
    return context ? cuCtxPushCurrent(context) : OK;
}

int cuCtxGetDevice(int *device) {
    ENTER_CONTEXT;
    return *device = context->ordinal, OK;
}

static int new_context(Context **out, int device, int green) {
    TRY(check_device(device));
    *out = malloc(sizeof **out);
    return **out = (Context){device, contexts[device].physical, .green = green}, OK;
}

int cuCtxCreate(Context **out, void *parameters, unsigned flags, int device) {
    return new_context(out, device, 0) ?: cuCtxPushCurrent(*out);
}

int cuCtxDestroy(Context *context) {
    ENTER;
    drain_context(context);
    return context->destroyed = 1, OK;
}

int cuDeviceGetDevResource(int device, void *resource, int type) { return check_device(device); }
int cuDevResourceGenerateDesc(void **out, void *resources, unsigned count) { return ready(); }
int cuCtxFromGreenCtx(Context **out, Context *green) { return *out = green, ready(); }

int cuGreenCtxCreate(Context **out, void *resources, int device, unsigned flags) {
    return new_context(out, device, 1);
}

/* Its work goes on. */
int cuGreenCtxDestroy(Context *green) { return green->destroyed = 1, ready(); }

int cuCtxEnablePeerAccess(Context *peer, unsigned flags) {
    ENTER_CONTEXT;
    if (context->peers & 1u << peer->ordinal) return PEER_ACCESS_ALREADY_ENABLED;
    context->peers |= 1u << peer->ordinal;
    return OK;
}
