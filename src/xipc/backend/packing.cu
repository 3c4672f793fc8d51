// The kernel that makes many copies in one launch, in the C++ that CUDA and HIP have in common.
// A backend that ships it compiled must compile it again when this or casts.cuh changes.
//
// `table` is laid out by packing.py. Word 0 is the number of pieces, and each piece has four words:
// dst, src, a count, and the tiles up to its end | where its recipe is << 32. A block takes a tile.
//
// With no recipe, the count is of bytes, and a tile is 16 KiB of them. With one, it is of units,
// which are contiguous on both sides, and the piece's tiles take turns at them. A recipe is the
// chain of casts, a unit's width, the first unit, ndim, and then (size, dst's stride, src's stride)
// from the innermost dimension. The width is 8 or 1 elements in a cast, and else 16, 4, 2 or 1 bytes.
#define CAST_FUNCTION __device__ __forceinline__
#include "casts.cuh"

#ifndef TABLE_WORDS
#define TABLE_WORDS 4000
#endif

typedef unsigned long long u64;
#ifdef __clang__  // an array of HIP's uint4 would spill from the registers
typedef unsigned Wide __attribute__((vector_size(16)));
#else
typedef uint4 Wide;
#endif

constexpr u64 TILE = 16 * 1024;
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

__device__ __forceinline__ void cast_one(char *dst, const char *src, unsigned chain) {
    unsigned value = source_size(chain) == 4 ? *(const unsigned *)src : *(const unsigned short *)src;
    recast(&value, 1, chain);
    if (result_size(chain) == 4) *(unsigned *)dst = value;
    else *(unsigned short *)dst = value;
}

__device__ __forceinline__ void cast_eight(char *dst, const char *src, unsigned chain) {
    union {
        Wide wide[2];
        unsigned words[8];
    } in, out;
    unsigned values[8];
    in.wide[0] = ((const Wide *)src)[0];
    if (source_size(chain) == 4) {
        in.wide[1] = ((const Wide *)src)[1];
        for (int i = 0; i < 8; i++) values[i] = in.words[i];
    } else {
        for (int i = 0; i < 8; i++) values[i] = in.words[i / 2] >> i % 2 * 16 & 0xffff;
    }
    recast(values, 8, chain);
    if (result_size(chain) == 4) {
        for (int i = 0; i < 8; i++) out.words[i] = values[i];
        ((Wide *)dst)[1] = out.wide[1];
    } else {
        for (int i = 0; i < 4; i++) out.words[i] = values[2 * i] | values[2 * i + 1] << 16;
    }
    ((Wide *)dst)[0] = out.wide[0];
}

__device__ __forceinline__ void move_unit(const u64 *piece, const u64 *recipe, u64 unit) {
    const unsigned chain = recipe[0], width = recipe[1];
    const unsigned last = 1 + 3 * (unsigned)recipe[3];
    u64 dst = piece[0], src = piece[1], rest = recipe[2] + unit;
    // An index, since for a pointer that moves, HIP's compiler gives each thread a copy of the table.
#pragma unroll 1
    for (unsigned d = 4; d < last; d += 3) {
        const u64 outer = rest / recipe[d], index = rest - outer * recipe[d];
        dst += index * recipe[d + 1], src += index * recipe[d + 2], rest = outer;
    }
    char *to = (char *)(dst + rest * recipe[last + 1]);
    const char *from = (const char *)(src + rest * recipe[last + 2]);
    if (width == 8) cast_eight(to, from, chain);
    else if (width == 16) *(Wide *)to = *(const Wide *)from;
    else if (chain) cast_one(to, from, chain);
    else if (width == 4) *(unsigned *)to = *(const unsigned *)from;
    else if (width == 2) *(short *)to = *(const short *)from;
    else *to = *from;
}

__device__ __forceinline__ void copy_tile(const u64 *words) {
    unsigned low = 0, high = (unsigned)words[0] - 1;
    while (low < high) {
        const unsigned middle = (low + high) / 2;
        if ((unsigned)words[4 + 4 * middle] <= blockIdx.x) low = middle + 1;
        else high = middle;
    }
    const u64 *piece = words + 1 + 4 * low;
    const unsigned before = low ? (unsigned)piece[-1] : 0;
    const u64 tile = blockIdx.x - before;

    if (piece[3] >> 32) {
        const u64 step = (u64)((unsigned)piece[3] - before) * THREADS;
#pragma unroll 1
        for (u64 unit = tile * THREADS + threadIdx.x; unit < piece[2]; unit += step)
            move_unit(piece, words + (piece[3] >> 32), unit);
        return;
    }

    char *dst = (char *)piece[0] + tile * TILE;
    const char *src = (const char *)piece[1] + tile * TILE;
    const u64 alignment = piece[0] | piece[1], nbytes = min(TILE, piece[2] - tile * TILE);
    if (alignment % 16 == 0) copy_as<Wide>(dst, src, nbytes);
    else if (alignment % 2 == 0) copy_as<short>(dst, src, nbytes);
    else copy_as<char>(dst, src, nbytes);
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
