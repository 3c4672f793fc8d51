"""Where `multiprocessing`'s pickles, of any release, look for these."""

from xipc.integrations.multiprocessing import _rebuild, _rebuild_queue, _Undelivered
from xipc.integrations.torch.reducers import _rebuild_storage, _rebuild_tensor

__all__ = ["_Undelivered", "_rebuild", "_rebuild_queue", "_rebuild_storage", "_rebuild_tensor"]
