"""Where `multiprocessing`'s pickles, of any release, look for these."""

from xipc.integrations.multiprocessing import _rebuild, _rebuild_queue, _Undelivered

__all__ = ["_Undelivered", "_rebuild", "_rebuild_queue"]
