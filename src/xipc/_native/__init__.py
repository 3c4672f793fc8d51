"""The data plane, and what Python cannot do. `module.c` has the map, and `binding.h` the rules."""
