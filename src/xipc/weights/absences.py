"""The names that earlier versions had and this one lacks, and the last version to have each.

Subscribers skip versions. This tells one that it has skipped an array which may never come again.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from xipc.memory import modules
from xipc.runtime.wording import some_of
from xipc.sharing.protocol import messages
from xipc.weights import pages

_MOST, _MOST_VERSIONS = 4096, 32  # so that a trainer which keeps making up names grows no table


class Absences(msgspec.Struct, array_like=True, frozen=True):
    last_in: dict[str, messages.Count] = {}
    """Oldest first."""
    forgotten: messages.Count = 0
    """The newest version of those names for which there was no room."""
    numbers: dict[messages.Count, messages.Count] = {}
    """Those of the versions above, where they differ from the version."""

    def after(self, version: int) -> list[str]:
        return [name for name, last in self.last_in.items() if last > version]

    def lost_after(self, version: int, wanted: Collection[str] | None) -> str:
        """What a subscriber that has this version has missed, as a clause; or "".

        With `wanted`, only those names count.
        """
        if names := among(self.after(version), wanted):
            what, last = some_of(names), self.last_in[names[0]]
        elif self.forgotten > version:
            what, last = "other arrays", self.forgotten
        else:
            return ""
        number = self.numbers.get(last, last)
        return (
            f"this subscriber skipped version {number}, which had {what}, and the newest does not"
        )


def among(names: Sequence[str], wanted: Collection[str] | None) -> Sequence[str]:
    if not names or wanted is None:
        return names
    bare = set(map(modules.bare, wanted))
    return [name for name in names if modules.bare(name) in bare]


DECODER = msgspec.msgpack.Decoder(Absences)
ADVICE = "Publish every array that changes in every version, or use send_all, which skips nothing"


class History(NamedTuple):
    """A publisher's record, as of one version."""

    version: int = 0
    number: int = 0
    catalog: bytes = b""
    extras: tuple[str, ...] = ()
    absences: Absences = Absences()
    encoded: bytes = messages.encode(Absences())

    def then(self, version: int, number: int, catalog: bytes, extras: tuple[str, ...]) -> "History":
        if not self.version or (catalog, extras) == (self.catalog, self.extras):
            return History(version, number, catalog, extras, self.absences, self.encoded)
        before = dict.fromkeys((*pages.names_in(self.catalog), *self.extras), self.version)
        present = {*pages.names_in(catalog), *extras}
        gone = [each for each in (self.absences.last_in | before).items() if each[0] not in present]
        recent = sorted({last for _, last in gone})[-_MOST_VERSIONS:]
        kept = [each for each in gone if each[1] >= recent[0]][-_MOST:]
        dropped = {last for _, last in set(gone).difference(kept)}
        forgotten = max(dropped, default=self.absences.forgotten)
        known = self.absences.numbers | {self.version: self.number}
        numbers = {v: known[v] for v in (*recent, forgotten) if known.get(v, v) != v}
        absences = Absences(dict(kept), forgotten, numbers)
        return History(version, number, catalog, extras, absences, messages.encode(absences))
