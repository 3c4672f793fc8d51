"""Buffers and arrays: our own, and those of the frameworks."""
