"""Streams, signals and events."""
