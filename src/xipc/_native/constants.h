/* What Python takes from C, so as not to state it again. */
#pragma once

#include "binding.h"

int add_constants(PyObject *module);
