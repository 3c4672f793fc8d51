/* The clock, futexes and threads. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

double now(void);
uint64_t this_thread(void);             /* never 0, and never the same for two threads */
int start_thread(void *(*run)(void *)); /* 0 or an errno */
void futex_sleep(_Atomic uint32_t *word, uint32_t seen, double seconds);
void futex_wake(_Atomic uint32_t *word);
void nap(double seconds);
