"""A holder's answer to a process that asks to stand by: all that is needed to offer the export."""

import os
import time
from functools import partial
from typing import NamedTuple

from msgspec import Raw

from xipc.runtime.daemons import start_daemon
from xipc.runtime.owned_fds import OwnedFds
from xipc.sharing.exporting import listing
from xipc.sharing.exporting.lineage import Lineage
from xipc.sharing.exporting.manifest import Offer
from xipc.sharing.exporting.registry import Export, Refused, Registry
from xipc.sharing.protocol import messages

_KERNELS_TIME = 0.25  # a dying process's fds close before the driver has stopped its kernels


class Answer(NamedTuple):
    bequest: messages.Bequest
    fds: list[int]
    owners: list[object]
    """What keeps those open until they have been sent."""


def answer(exports: Registry, request: messages.StandBy, who: messages.Hello) -> Answer:
    with exports.lock:
        export = exports.find(None, request.name)
        if export is None or (offer := export.offer) is None:
            raise Refused("stale", "it was revoked")
        if request.lineage is not None:
            if export.lineage is None or export.lineage.token != request.lineage:
                raise Refused("unfit", "another export has taken its name")
        elif export.heir_to is None:
            _check(export, offer)
        lineage = export.lineage = export.lineage or Lineage()
        tenure = lineage.tenure()
        lifeline = offer.lifeline or _new_lifeline(exports, request.name, who)
    bequest = messages.Bequest(lineage.token, Raw(offer.manifest), listing.memory_of(offer))
    others = tenure, lifeline, lineage.withdrawal
    return Answer(bequest, [*offer.fds, *(each.fileno() for each in others)], [offer, *others])


def _check(export: Export, offer: Offer) -> None:
    if reason := _why_unfit(export, offer):
        raise Refused("unfit", reason)
    if not all(fence.done() for fence, _ in offer.fences):
        raise Refused("busy", "the exporter's stream has yet to fill the memory")


def _why_unfit(export: Export, offer: Offer) -> str | None:
    if export.door is not None:
        return f"it is a {export.what}, which ends with its owner"
    if export.once or export.expires is not None:
        return "it ends by itself. Export it without once and ttl."
    if offer.counters:
        return "it has a signal or an event, which fails with its owner. Export those apart."
    if offer.forwards:
        return "its exporter has imported some of it. Keep that export, or export with copy=True."
    for block, region, _ in offer.regions.values():
        if block is not None and not block.kind.outlives_exporter:
            return (
                f"{region.kind!r} memory does not outlive its exporter. Export it with "
                "readonly=True and copy=None, or build it in shared_pool() or with kind='virtual'."
            )
    return None


def _new_lifeline(exports: Registry, name: str, who: messages.Hello) -> OwnedFds:
    (ours, theirs), lease = OwnedFds.pipe(), os.urandom(16)
    exports.lease(lease, who, None, name, "export")
    try:
        start_daemon("xipc-lifeline", partial(_release_at_the_end, exports, lease, ours))
    except RuntimeError as error:  # no more threads
        exports.release(lease)
        raise Refused("limit", str(error)) from None
    exports.commit(lease)
    return theirs


def _release_at_the_end(exports: Registry, lease: bytes, lifeline: OwnedFds) -> None:
    while os.read(lifeline.fileno(), 4096):
        pass
    lifeline.close()
    time.sleep(_KERNELS_TIME)
    exports.release(lease)
