// The kernel that packs and unpacks a channel's slot, in the C++ that CUDA and HIP have in common.
// A backend that ships it compiled must compile it again when this changes.
//
// `table` is laid out by packing.py. Word 0 is the number of pieces, and each piece has four words:
// dst, src, nbytes, and the tiles up to its end | where its strides are << 32. Strides are:
// on_source, itemsize, the first element, ndim, then (size, stride) from the innermost dimension.
#ifndef TABLE_WORDS
#define TABLE_WORDS 4000
#endif

typedef unsigned long long u64;
#ifdef __clang__  // an array of HIP's uint4 would spill from the registers
typedef unsigned Wide __attribute__((vector_size(16)));
#else
typedef uint4 Wide;
#endif

constexpr u64 TILE = 64 * 1024;
constexpr unsigned THREADS = 256;

template <int WORDS>
struct Table {
    u64 words[WORDS];
};

template <typename T>
__device__ void copy_as(char *dst, const char *src, unsigned nbytes) {
    const unsigned count = nbytes / sizeof(T);
    unsigned i = threadIdx.x;
#pragma unroll 1
    for (; i + 3 * THREADS < count; i += 4 * THREADS) {
        T held[4];  // all four loads are in flight before the first store
        for (int j = 0; j < 4; j++) held[j] = ((const T *)src)[i + j * THREADS];
        for (int j = 0; j < 4; j++) ((T *)dst)[i + j * THREADS] = held[j];
    }
#pragma unroll 1
    for (; i < count; i += THREADS) ((T *)dst)[i] = ((const T *)src)[i];
    i = count * sizeof(T) + threadIdx.x;
    if (i < nbytes) dst[i] = src[i];
}

__device__ __forceinline__ void copy_tile(const u64 *words) {
    unsigned low = 0, high = (unsigned)words[0] - 1;
    while (low < high) {
        const unsigned middle = (low + high) / 2;
        if ((unsigned)words[4 + 4 * middle] <= blockIdx.x) low = middle + 1;
        else high = middle;
    }
    const u64 *piece = words + 1 + 4 * low;
    char *dst = (char *)piece[0];
    const char *src = (const char *)piece[1];
    const u64 start = (blockIdx.x - (low ? (unsigned)piece[-1] : 0)) * TILE;
    const u64 end = min(start + TILE, piece[2]);

    if (!(piece[3] >> 32)) {
        const u64 alignment = piece[0] | piece[1];
        if (alignment % 16 == 0) copy_as<Wide>(dst + start, src + start, end - start);
        else if (alignment % 2 == 0) copy_as<short>(dst + start, src + start, end - start);
        else copy_as<char>(dst + start, src + start, end - start);
        return;
    }

    // A tile takes the elements that begin inside it.
    const u64 *strides = words + (piece[3] >> 32);
    const u64 itemsize = strides[1];
#pragma unroll 1
    for (u64 i = (start + itemsize - 1) / itemsize + threadIdx.x; i * itemsize < end; i += THREADS) {
        u64 rest = strides[2] + i, offset = 0;
#pragma unroll 1
        for (unsigned d = 0; d < strides[3]; d++) {
            const u64 size = strides[4 + 2 * d], outer = rest / size;
            offset += (rest - outer * size) * strides[5 + 2 * d];
            rest = outer;
        }
        char *to = dst + (strides[0] ? i * itemsize : offset);
        const char *from = src + (strides[0] ? offset : i * itemsize);
        if (((u64)to | (u64)from | itemsize) % 2 == 0) {
#pragma unroll 1
            for (unsigned b = 0; b < itemsize; b += 2) *(short *)(to + b) = *(const short *)(from + b);
        } else {
#pragma unroll 1
            for (unsigned b = 0; b < itemsize; b++) to[b] = from[b];
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
batch_copy(const __grid_constant__ Table<TABLE_WORDS> table) {
    copy_tile(table.words);
}

// For a message's few tensors. A launch takes longer the larger its argument is.
extern "C" __global__ void __launch_bounds__(THREADS)
few_copies(const __grid_constant__ Table<65> table) {
    copy_tile(table.words);
}
