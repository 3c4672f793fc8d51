"""Queues: many producers, each item to one consumer, and requests with replies."""
