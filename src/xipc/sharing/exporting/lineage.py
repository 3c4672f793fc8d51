"""What the holder of a name shares with the processes that stand by to take it over.

The kernel brings them all news, so a process that was stopped misses none:

- Each holder has a pipe for its *tenure*, which hangs up when it gives up the name or dies.
- One eventfd becomes readable, for good, when any holder *withdraws* the export by revoking or
  replacing it. Nobody may offer that memory again.
- The first exporter gives each standby a pipe, its *lifeline*, which counts as a lease until it
  hangs up. A standby hands it on to whoever gets the memory from it. So the first exporter, which
  may outlive them all, does not use the memory for something else.
"""

import os
import select

from xipc.runtime.owned_fds import OwnedFds
from xipc.runtime.waking import Bell


class Lineage:
    """A first exporter passes no arguments. `token` tells this export from others of its name."""

    def __init__(self, token: bytes | None = None, withdrawal: Bell | None = None) -> None:
        self.token = token or os.urandom(16)
        self.withdrawal = withdrawal or Bell()
        self.left = Bell()
        """It rings when this process has no more part in the export."""
        self._tenure: tuple[OwnedFds, OwnedFds] | None = None

    def is_withdrawn(self) -> bool:
        poller = select.poll()
        poller.register(self.withdrawal, select.POLLIN)
        return bool(poller.poll(0))

    def tenure(self) -> OwnedFds:
        """The end for standbys to watch. Ask under the registry's lock, while the name is held."""
        self._tenure = self._tenure or OwnedFds.pipe()
        return self._tenure[0]

    def leave(self) -> None:
        """Call it once the name is free."""
        tenure, self._tenure = self._tenure, None
        if tenure is not None:
            tenure[1].close()
        self.left.ring()
