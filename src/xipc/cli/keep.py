"""`xipc keep`: standing by for every export whose name matches, as it appears."""

import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from xipc.backend.errors import NotExportableError, WaitTimeoutError, XipcError
from xipc.cli import ls
from xipc.runtime.deadline import Deadline
from xipc.sharing.exporting import listing
from xipc.sharing.exporting.server import server_in
from xipc.sharing.importing.standby import stand_by
from xipc.sharing.protocol import names
from xipc.sharing.protocol.folders import default_folder

_ROUND = 0.1


class _Keeper:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns, self._folder = patterns, default_folder()
        self._exports = server_in(self._folder).exports
        self._said: dict[str, str] = {}

    def look(self) -> bool:
        """Returns whether every name that matches has been dealt with."""
        wanted = list(filter(self._matches, names.offered_in(self._folder)))
        kept = {export.heir_to for export in self._exports.open_ones(self)}
        self._said = {name: said for name, said in self._said.items() if name in wanted}
        return all([self._keep(name) for name in wanted if name not in kept])  # noqa: C419

    def _matches(self, name: str) -> bool:
        return any(name == each or fnmatchcase(name, each) for each in self._patterns)

    def _keep(self, name: str) -> bool:
        try:
            stand_by(self._folder, self, name, Deadline(0), int, str)
        except WaitTimeoutError:  # its exporter is filling it, is stopped, or has just gone
            return False
        except XipcError as error:
            if self._said.get(name) != str(error):
                print(f"xipc: {error}", flush=True)
            self._said[name] = str(error)
            return isinstance(error, NotExportableError)
        offers = (export.offer for export in self._exports.named(name) if not export.revoked)
        memory = [each for offer in offers if offer for each in listing.memory_of(offer)]
        print(f"Keeping {name!r}: {ls.memory(memory) or 'no memory'}.", flush=True)
        return True


def run(patterns: Sequence[str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    keeper, start = _Keeper(patterns), Deadline(5.0)
    with suppress(KeyboardInterrupt):
        while not keeper.look() and start.left():
            time.sleep(_ROUND)
        print(f"Ready: keeping what matches {' or '.join(map(repr, patterns))}.", flush=True)
        while True:
            time.sleep(_ROUND)
            keeper.look()
