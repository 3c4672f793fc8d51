// The packing kernel's own source, run on the CPU one thread after another.
#include <stdint.h>

#define __device__ static
#define __forceinline__ inline
#define __global__ __attribute__((visibility("hidden")))
#define __grid_constant__
#define __launch_bounds__(threads)

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

static __thread struct {
    unsigned x;
} threadIdx, blockIdx;

template <typename T> static T min(T a, T b) { return a < b ? a : b; }

#include "../../../../src/xipc/backend/packing.cu"

extern "C" void run_batch_copy(const uint64_t *table, uint64_t blocks) {
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) copy_tile((const u64 *)table);
}
