/* What xipc_cuda's batch_copy kernel does, on the CPU. */
#include "standin.h"

void run_batch_copy(const uint64_t *table, uint64_t blocks) {
    uint64_t tiles = 0;
    for (const uint64_t *piece = table + 1; piece < table + 1 + 4 * table[0]; piece += 4) {
        char *dst = (char *)piece[0], *src = (char *)piece[1];
        const uint64_t *strides = table + (piece[3] >> 32), itemsize = strides[1];
        tiles += (piece[2] + 65535) / 65536;
        if (tiles != (uint32_t)piece[3] || tiles > blocks) abort();
        if (strides == table) memcpy(dst, src, piece[2]);
        for (uint64_t i = 0; strides != table && i * itemsize < piece[2]; i++) {
            uint64_t rest = strides[2] + i, offset = 0;
            for (uint64_t d = 0; d < strides[3]; rest /= strides[4 + 2 * d++])
                offset += rest % strides[4 + 2 * d] * strides[5 + 2 * d];
            if (strides[0]) memcpy(dst + i * itemsize, src + (int64_t)offset, itemsize);
            else memcpy(dst + (int64_t)offset, src + i * itemsize, itemsize);
        }
    }
}
