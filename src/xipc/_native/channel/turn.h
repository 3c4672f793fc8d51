/* Threads taking turns on one end of a channel.
 *
 * The GIL guards the queue. Each waiter sleeps on a futex in its own frame, and the thread whose
 * turn ends hands it to the first, so a thread that sends in a loop cannot starve the others. */
#pragma once

#include "channel/ring.h"

int take_turn(Ring *ring, const Deadline *deadline, Check check);
void end_turn(Ring *ring);
PyObject *turn_object(Ring *ring);   /* takes over the turn; with NULL, one that has ended */
PyObject *turn_blockers(Ring *ring); /* for a task, which must not sleep in `take_turn` */
