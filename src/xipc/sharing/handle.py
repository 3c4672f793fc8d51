"""Pickles made by xipc 0.1 look for `Handle` here."""

from xipc.sharing.protocol.handle import Handle

__all__ = ["Handle"]
