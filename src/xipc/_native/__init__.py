"""The data plane, and what Python cannot do. `native.h` has the rules."""
