/* The steps of one message, which `send`, a reservation and a transfer all take.
 *
 * A thread has the turn from before it picks a slot until it has published or given up. Nothing is
 * recorded before the publication, so a message that fails earlier leaves the channel as it was. */
#pragma once

#include "channel/pool.h"

int check_open(void *sending);
int check_heard(Sending *self); /* raises if it requires a receiver, and has none */
int begin(Sending *self, const Deadline *deadline); /* takes the turn */
int alert(Sending *self); /* wakes a receiver that sleeps, while its message is being made */
void ring_bells(Sending *self);
int switch_to(Sending *self, Stream *stream, const Deadline *deadline);
/* A slot that work enqueued on `stream` from now on may overwrite. Unless `patient`, the caller
 * must look at `unmapped` itself. */
int acquire(Sending *self, uint64_t nbytes, Stream *stream, const Deadline *deadline, int patient);
uint64_t slot_address(const Sending *self, int slot);
/* The message's number. `state` is as for `timeline_submit`. */
PyObject *publish(Sending *self, int slot, Stream *stream, int form, PyObject *body, PyObject *meta,
                  int state);
