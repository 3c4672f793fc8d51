/* A message is contiguous arrays in shared memory, and a header in host memory. The header is a
 * Head, then a body, which gives the arrays' shapes and the tree around them, then the meta. */
#pragma once

#include <stdint.h>

#define ALIGNMENT 256 /* of each array; every framework takes that as it is */

typedef struct {
    uint32_t form;
    uint32_t body, meta; /* their sizes */
} Head;
