/* A call's time-out, as C keeps it. `deadline_left` needs no GIL. */
#pragma once

#include "binding.h"

#define SLICE 0.05 /* how often a sleeper looks for Ctrl-C and for being closed */

typedef struct {
    double start, timeout;
} Deadline;

int deadline_from(PyObject *timeout, Deadline *deadline); /* None, seconds or a Python Deadline */
double deadline_left(const Deadline *deadline, double at_most);
PyObject *deadline_object(const Deadline *deadline);
int timed_out(const Deadline *deadline, PyObject *awaited); /* always -1; takes over `awaited` */
