/* Why an object is being dropped, which Python does not tell a finaliser.
 *
 * The names of a call that has raised live as long as the exception's traceback, and a future or a
 * task may keep that for any time. No exception is in flight when they go, so only C's own stack
 * shows it. service/failures.py does the rest. */
#pragma once

#include "binding.h"

/* Quick: whether the object is one of a traceback's or a generator's, which is going too. */
int goes_with_a_frame(void);
/* Given what a finaliser has fetched: that exception, or else a GeneratorExit. */
PyObject *cause_of_dropping(PyObject **type, PyObject **error, PyObject **traceback);
