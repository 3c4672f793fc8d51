/* Anchor: the one reference that all of a process's exports have to the owner of their memory.
 *
 * Because there is only one, the owner's reference count says whether the program still has it.
 *
 * To hold a PyTorch storage is not to hold its memory, which `resize_` replaces. So an anchor marks
 * its storage as not resizable. sharing/exporting/resizing.py finds the fields that are changed
 * here, and gives storages a `resize_` that leaves the old memory to the anchor. */
#pragma once

#include "binding.h"

PyObject *anchor_of(PyObject *owner);
