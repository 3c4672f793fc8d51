"""Copying users' arrays into shared memory and out of it, for channels, queues and publishers."""
