// A program that knows nothing of xipc. It talks over the socket whose fd is its second argument.
//
//   interop import FD   opens the handles that it is sent, and adds 1 to each byte
//   interop export FD   sends handles to memory that holds 0, 1, 2, ..., and waits to be let go
#include <cuda.h>
#include <cuda_runtime.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define CHECK(call) \
    if (int error = (int)(call)) fprintf(stderr, "%s: error %d\n", #call, error), exit(1)

struct Message {
    char kind[8];
    uint64_t offset, nbytes;
    char data[64];
};

__global__ void add(unsigned char *bytes, size_t count, int slope) {
    for (size_t i = threadIdx.x; i < count; i += blockDim.x) bytes[i] = slope ? i : bytes[i] + 1;
}

// One message, with at most one fd. Returns the received fd, or -2 at the end.
static int transfer(int sock, Message &message, bool sending, int fd = -1) {
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {};
    iovec vector = {&message, sizeof message};
    msghdr header = {nullptr, 0, &vector, 1, control, sending && fd < 0 ? 0 : sizeof control, 0};
    cmsghdr *rights = (cmsghdr *)control;
    if (sending) {
        rights->cmsg_len = CMSG_LEN(sizeof fd), rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), &fd, sizeof fd);
        return sendmsg(sock, &header, 0);
    }
    if (recvmsg(sock, &header, 0) <= 0) return -2;
    if (header.msg_controllen) memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    return fd;
}

static char *map_chunk(CUmemGenericAllocationHandle chunk, size_t size) {
    CUdeviceptr ptr;
    CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CHECK(cuMemAddressReserve(&ptr, size, 0, 0, 0));
    CHECK(cuMemMap(ptr, size, 0, chunk, 0));
    CHECK(cuMemSetAccess(ptr, size, &access, 1));
    return (char *)ptr;
}

static void import_all(int sock) {
    Message message;
    for (int fd; (fd = transfer(sock, message, false)) != -2;) {
        char *base = nullptr;
        if (!strcmp(message.kind, "event")) {
            cudaEvent_t event;
            CHECK(cudaIpcOpenEventHandle(&event, *(cudaIpcEventHandle_t *)message.data));
            CHECK(cudaStreamWaitEvent(0, event));
            continue;
        } else if (!strcmp(message.kind, "device")) {
            auto handle = *(cudaIpcMemHandle_t *)message.data;
            CHECK(cudaIpcOpenMemHandle((void **)&base, handle, cudaIpcMemLazyEnablePeerAccess));
        } else if (!strcmp(message.kind, "pool")) {
            cudaMemPool_t pool;
            auto type = cudaMemHandleTypePosixFileDescriptor;
            CHECK(cudaMemPoolImportFromShareableHandle(&pool, (void *)(intptr_t)fd, type, 0));
            CHECK(cudaMemPoolImportPointer((void **)&base, pool, (cudaMemPoolPtrExportData *)message.data));
        } else {
            CUmemGenericAllocationHandle chunk;
            auto type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            CHECK(cuMemImportFromShareableHandle(&chunk, (void *)(intptr_t)fd, type));
            base = map_chunk(chunk, *(uint64_t *)message.data);
        }
        add<<<1, 64>>>((unsigned char *)base + message.offset, message.nbytes, 0);
    }
    CHECK(cudaDeviceSynchronize());
}

static void export_all(int sock) {
    const uint64_t size = 2 << 20;
    char *memory[4];
    int pool_fd, chunk_fd;
    Message messages[] = {{"device", 5, 3}, {"pool", 6, 3}, {"pool", 7, 3}, {"virtual", 8, 3}, {"event"}};

    CHECK(cudaMalloc(&memory[0], size));
    CHECK(cudaIpcGetMemHandle((cudaIpcMemHandle_t *)messages[0].data, memory[0]));

    cudaMemPool_t pool;
    cudaMemPoolProps pool_properties = {cudaMemAllocationTypePinned, cudaMemHandleTypePosixFileDescriptor};
    pool_properties.location.type = cudaMemLocationTypeDevice;
    CHECK(cudaMemPoolCreate(&pool, &pool_properties));
    CHECK(cudaMemPoolExportToShareableHandle(&pool_fd, pool, pool_properties.handleTypes, 0));
    for (int i : {1, 2}) {
        CHECK(cudaMallocFromPoolAsync((void **)&memory[i], size, pool, 0));
        CHECK(cudaMemPoolExportPointer((cudaMemPoolPtrExportData *)messages[i].data, memory[i]));
    }

    CUmemGenericAllocationHandle chunk;
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    CHECK(cuMemCreate(&chunk, size, &properties, 0));
    CHECK(cuMemExportToShareableHandle(&chunk_fd, chunk, properties.requestedHandleTypes, 0));
    memory[3] = map_chunk(chunk, size);
    memcpy(messages[3].data, &size, sizeof size);

    cudaEvent_t filled;
    for (char *bytes : memory) add<<<1, 1>>>((unsigned char *)bytes, size, 1);  // slowly
    CHECK(cudaEventCreateWithFlags(&filled, cudaEventDisableTiming | cudaEventInterprocess));
    CHECK(cudaEventRecord(filled));
    CHECK(cudaIpcGetEventHandle((cudaIpcEventHandle_t *)messages[4].data, filled));

    int fds[] = {-1, pool_fd, pool_fd, chunk_fd, -1};
    for (int i = 0; i < 5; i++) transfer(sock, messages[i], true, fds[i]);
    transfer(sock, messages[0], false);
}

int main(int argc, char **argv) {
    CHECK(cudaFree(0));
    (strcmp(argv[1], "import") ? export_all : import_all)(atoi(argv[2]));
}
