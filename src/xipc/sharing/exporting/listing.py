"""What this process tells `xipc ls`. It holds no secret, and no command line, which might."""

import os
import sys
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.exporting.registry import Export, Registry
from xipc.sharing.protocol import messages

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_LONGEST_PROGRAM = 40  # so that a queue's row has room for the container's number


@fork.per_process
def orphaned() -> weakref.WeakValueDictionary[int, weakref.WeakValueDictionary[Hashable, Block]]:
    """The mappings of each exporter that has died."""
    return weakref.WeakValueDictionary()


def introduce() -> messages.Hello:
    folder, script = os.path.split(sys.argv[0] if sys.argv else "")
    program = os.path.basename(folder) if script == "__main__.py" else script
    program = messages.printable("python" if program in ("", "-c") else program)
    return messages.Hello(os.getpid(), program, _container())


def program_of(peer: messages.Hello | messages.Listing) -> str:
    """Its name for people. In another container its pid says little, so that is named too."""
    program, container = messages.printable(peer.program), messages.printable(peer.container)
    if container.partition(" ")[0] in ("", _container().partition(" ")[0]):
        return program
    return f"{program[:_LONGEST_PROGRAM]} in container {container}"


def _container() -> str:
    """The number of this pid namespace, as `lsns` shows it, and the host name, which is a pod's."""
    try:
        return f"{os.stat('/proc/self/ns/pid').st_ino} on {os.uname().nodename}"
    except OSError:
        return ""


def describe(exports: Registry) -> messages.Listing:
    rows, everything, unmapped = [], set(), list[messages.Holding]()
    for export, offer, blocks, holders in _listed(exports):
        everything.update(blocks)
        unmapped += offer.unmapped
        counts = Counter((hello.pid, hello.program) for hello in holders)
        who = [messages.Holder(*holder, leases) for holder, leases in counts.items()]
        what, door = export.what, export.door
        rows.append(
            messages.Listed(
                name=export.name or export.heir_to,
                channel=what == "channel",
                publisher=what == "publisher",
                queue=what == "queue",
                revoked=export.revoked,
                memory=[*_holdings(blocks), *offer.unmapped],
                holders=who,
                stats=None if door is None else door.stats(),
                standby=export.heir_to is not None and not (export.name or export.revoked),
            )
        )
    orphans = [block for mapped in _live(orphaned()) for block in _live(mapped)]
    me = introduce()
    memory = _holdings(everything) + unmapped
    return messages.Listing(me.pid, me.program, me.container, rows, memory, _holdings(orphans))


def memory_of(offer: Offer) -> list[messages.Holding]:
    return [*_holdings(_blocks_of(offer)), *offer.unmapped]


def _blocks_of(offer: Offer) -> list[Block]:
    return [offered.block for offered in offer.regions.values() if offered.block is not None]


def _listed(exports: Registry) -> list[tuple[Export, Offer, list[Block], list[messages.Hello]]]:
    """A snapshot or a segment counts as its service's memory. Once revoked, it has its own row."""
    publishers: dict[str | None, list[Block]] = {}
    rows = []
    for export, offer, holders in exports.snapshot():  # oldest first
        blocks = _blocks_of(offer)
        if (door := export.door) is not None:
            blocks += door.later_blocks()
        if export.snapshot_of in publishers and not export.revoked:
            publishers[export.snapshot_of] += blocks
        elif export.what != "arena":
            rows.append((export, offer, blocks, holders))
            if export.what in ("publisher", "channel"):
                publishers[export.name] = blocks
    return rows


def _live(table: weakref.WeakValueDictionary[_Key, _Value]) -> list[_Value]:
    """The live values of a weak dictionary, read safely while other threads add to it."""
    return [value for ref in table.valuerefs() if (value := ref()) is not None]


def _holdings(blocks: Iterable[Block]) -> list[messages.Holding]:
    sizes: Counter[tuple[str, int, str, str]] = Counter()
    for block in blocks:
        info = block.context.info
        sizes[block.context.backend, info.index, info.uuid, block.kind.name] += block.memory.nbytes
    return [messages.Holding(*place, nbytes) for place, nbytes in sorted(sizes.items())]
