"""Where `multiprocessing`'s pickles, of any release, look for these two."""

from xipc.integrations.multiprocessing import _rebuild, _Undelivered

__all__ = ["_Undelivered", "_rebuild"]
