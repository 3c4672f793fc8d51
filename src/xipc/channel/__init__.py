"""Channels: a ring that is mapped once, through which a sender streams to its receivers."""
