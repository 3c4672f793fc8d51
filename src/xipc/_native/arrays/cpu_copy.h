/* A copy on the CPU, which may be strided on either side, and may cast. */
#pragma once

#include "sync/driver.h"

void cast_on_the_cpu(const Copy *copy, unsigned casts); /* needs no GIL */
