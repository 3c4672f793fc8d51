"""The one number by which processes know that they understand each other."""

from xipc.backend.errors import InvalidHandleError

RELEASE = "0.3.0"
PROTOCOL = 2
"""Raise it with any change to a message, a handle's text or the layout of a shared page."""


def other_protocol(protocol: int, release: str) -> InvalidHandleError:
    """The error for a peer that gave this `protocol` and `release`, in a handle or a packet."""
    theirs = "0.2 or earlier" if protocol < 2 else release  # protocol 1 does not tell its release
    return InvalidHandleError(
        f"the other process has xipc {theirs} (protocol {protocol}), and this one has xipc "
        f"{RELEASE} (protocol {PROTOCOL}). Install the same release for both, and restart them."
    )
