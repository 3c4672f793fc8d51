/* Initialisation, errors and devices. */
#include "forward.h"

#include <dlfcn.h>

#define MAX_DEVICES 16

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
int version;
__thread int device; /* every new thread starts on device 0 */

static __thread int last_error;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int (*find_function)(const char *, void **, int, uint64_t, int *);
static int count;
static pid_t initialised_in;
static void *contexts[MAX_DEVICES];

void crash(const char *what) {
    fprintf(stderr, "forwarding libamdhip64: ROCm would %s\n", what);
    abort();
}

void *cuda_function(const char *name) {
    void *function = NULL;
    int status;
    find_function(name, &function, 12000, 0, &status);
    if (!function) fprintf(stderr, "forwarding libamdhip64: libcuda has no %s\n", name), abort();
    return function;
}

static void initialise(void) {
    const char *text = getenv("FORWARD_HIP_VERSION"), *visible = getenv("HIP_VISIBLE_DEVICES");
    int major = 7, minor = 2;
    if (text) sscanf(text, "%d.%d", &major, &minor);
    version = VERSION(major, minor);
    initialised_in = getpid();
    if (visible && !*visible) return;
    if (visible) setenv("CUDA_VISIBLE_DEVICES", visible, 1);
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (library) find_function = dlsym(library, "cuGetProcAddress_v2");
    size_t *granularity = library ? dlsym(library, "standin_granularity") : NULL;
    if (granularity) *granularity = GRANULARITY;
    if (find_function && !CUDA(cuInit, 0)) CUDA(cuDeviceGetCount, &count);
}

static int ready(void) {
    pthread_once(&once, initialise);
    return count && initialised_in == getpid() ? OK : NO_DEVICE;
}

static int check_device(int ordinal) {
    TRY(ready());
    return ordinal >= 0 && ordinal < count ? OK : (last_error = INVALID_DEVICE);
}

void *context_of(int ordinal) {
    if (!contexts[ordinal]) CUDA(cuDevicePrimaryCtxRetain, &contexts[ordinal], ordinal);
    return contexts[ordinal];
}

int enter(void) {
    TRY(ready());
    return CUDA(cuCtxPushCurrent, context_of(device));
}

/* hip-python raises on a code that HIP does not have. */
static int translate(int error) {
    static const int shared[] = {0,   1,   2,   17,  100, 101, 200, 201, 304, 400, 500,
                                 600, 700, 704, 712, 713, 801, 900, 901, 905, 906, 907};
    for (size_t i = 0; i < sizeof shared / sizeof *shared; i++)
        if (shared[i] == error) return error;
    return 999;
}

int leave(int error) {
    void *popped;
    CUDA(cuCtxPopCurrent, &popped);
    error = translate(error);
    if (error || version < VERSION(7, 0)) last_error = error; /* sticky from 7.0 */
    return error;
}

int hipGetLastError(void) {
    int error = last_error;
    return last_error = OK, error;
}

int hipRuntimeGetVersion(int *out) { return ready(), *out = version, OK; }
int hipGetDeviceCount(int *out) { return *out = ready() ? 0 : count, ready(); }
int hipGetDevice(int *out) { return *out = device, ready(); }

int hipSetDevice(int ordinal) {
    TRY(check_device(ordinal));
    return device = ordinal, OK;
}

int hipDeviceGetName(char *name, int length, int ordinal) {
    char real[96];
    TRY(check_device(ordinal));
    TRY(CUDA(cuDeviceGetName, real, (int)sizeof real, ordinal));
    return snprintf(name, (size_t)length, "%s, through HIP", real), OK;
}

int hipDeviceGetUuid(char *uuid, int ordinal) {
    unsigned long long halves[2];
    char text[17] = "XX";
    TRY(check_device(ordinal));
    TRY(CUDA(cuDeviceGetUuid, halves, ordinal));
    if (!getenv("FORWARD_HIP_NO_UUID")) snprintf(text, sizeof text, "%016llx", halves[0]);
    return memcpy(uuid, text, 16), OK;
}

int hipDeviceGetPCIBusId(char *id, int length, int ordinal) {
    TRY(check_device(ordinal));
    return CUDA(cuDeviceGetPCIBusId, id, length, ordinal);
}

int hipDeviceGetAttribute(int *value, int attribute, int ordinal) {
    enum { MANAGED_MEMORY = 24, POOLS = 88, VIRTUAL_MEMORY = 89 };
    *value = attribute == MANAGED_MEMORY || attribute == POOLS || attribute == VIRTUAL_MEMORY;
    return check_device(ordinal);
}

int hipGetDevicePropertiesR0600(char *properties, int ordinal) {
    enum { SIZE = 1472, ARCHITECTURE = 1160 };
    TRY(check_device(ordinal));
    return strcpy((char *)memset(properties, 0, SIZE) + ARCHITECTURE, "gfx942:sramecc+:xnack-"), OK;
}

int hipDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    TRY(check_device(ordinal));
    return translate(CUDA(cuDeviceCanAccessPeer, can, ordinal, peer));
}

HIP(hipDeviceEnablePeerAccess, (int peer, unsigned flags), peer, flags) {
    return CUDA(cuCtxEnablePeerAccess, context_of(peer), flags);
}

HIP(hipMemGetInfo, (size_t *free, size_t *total), free, total) {
    return CUDA(cuMemGetInfo, free, total);
}
