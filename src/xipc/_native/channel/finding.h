/* Finding a receiver's next message, by its policy. See core/ring.h. */
#pragma once

#include "channel/slots.h"

typedef struct {
    int slot; /* -1 if there is none yet */
    uint64_t seq;
    uint32_t form;
} Next;

int check_connected(void *receiving);
uint64_t end_of(const Receiving *self); /* the number after its last message, or 0 */
/* None if `next` is a message that its sender has finished; else the blockers. With `a_start`, it
 * passes over the rest of a transfer that was given up. It needs the turn. */
PyObject *look(Receiving *self, Next *next, int a_start);
int take(Receiving *self, const Next *next, uint64_t task); /* its slot is then IN_HAND */
