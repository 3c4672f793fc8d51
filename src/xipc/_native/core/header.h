/* A message is contiguous arrays in shared memory, and a header in host memory. The header is a
 * Head, then a body, which gives the arrays' shapes and the tree around them, then the meta. */
#pragma once

#include <stdint.h>

#define ALIGNMENT 256 /* of each array; every framework takes that as it is */

/* Where an array goes after `used` bytes, as by Python's `place`. */
static inline uint64_t place_after(uint64_t used) { return used + -used % ALIGNMENT; }

typedef struct {
    uint32_t body, meta; /* their sizes */
} Head;
