/* Casts among float32, bfloat16 and float16, for both the packing kernel and the C module.
 *
 * They round to the nearest, and ties to even, as PyTorch's do. They use no compiler's half types,
 * so every processor gives the same bits. A value is its bits, in an `unsigned`.
 *
 * A chain is the formats that a value passes through, two bits each, from the lowest.
 * Define CAST_FUNCTION before you include this. */
enum { FLOAT32 = 1, BFLOAT16, FLOAT16 };

typedef union {
    unsigned bits;
    float value;
} Single;

CAST_FUNCTION unsigned source_size(unsigned chain) { return (chain & 3) == FLOAT32 ? 4 : 2; }

CAST_FUNCTION unsigned result_size(unsigned chain) {
    return source_size(chain >> (chain >> 4 ? 4 : 2));
}

CAST_FUNCTION unsigned from_float16(unsigned half) {
    const unsigned size = half & 0x7fff;
    Single tiny;
    tiny.value = (float)size / (1 << 24);
    const unsigned rebased = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
    return (half & 0x8000) << 16 | (size < 0x400 ? tiny.bits : rebased);
}

CAST_FUNCTION unsigned to_float16(unsigned bits) {
    const unsigned size = bits & 0x7fffffff;
    /* Beside 0.5, a float's last place is float16's smallest value, so the sum rounds to that. */
    Single tiny;
    tiny.bits = size;
    tiny.value += 0.5f;
    unsigned half = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    if (size < 0x38800000) half = tiny.bits - 0x3f000000;
    if (size >= 0x47800000) half = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (bits >> 16 & 0x8000) | half;
}

CAST_FUNCTION unsigned to_bfloat16(unsigned bits) {
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

CAST_FUNCTION void recast(unsigned *values, int count, unsigned chain) {
    for (; chain >> 2; chain >>= 2) {
        const unsigned from = chain & 3, to = chain >> 2 & 3;
        if (from == BFLOAT16)
            for (int i = 0; i < count; i++) values[i] <<= 16;
        if (from == FLOAT16)
            for (int i = 0; i < count; i++) values[i] = from_float16(values[i]);
        if (to == BFLOAT16)
            for (int i = 0; i < count; i++) values[i] = to_bfloat16(values[i]);
        if (to == FLOAT16)
            for (int i = 0; i < count; i++) values[i] = to_float16(values[i]);
    }
}
