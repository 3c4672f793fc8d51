/* The rescue thread: see guard.c. */
#pragma once

#include "binding.h"

int guard_setup(void);
