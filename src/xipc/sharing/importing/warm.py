"""Keeping C supplied with the mappings of recent imports, so that it can make the next by itself.

_native/sharing/importer.c does the importing.
"""

from collections.abc import Iterable
from functools import partial

from xipc._native import ext
from xipc.backend import PINNED
from xipc.memory import frameworks
from xipc.memory.locate import book_imports
from xipc.memory.storage import CPU
from xipc.runtime import fork
from xipc.runtime.block import Block
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import StreamRef
from xipc.runtime.reaper import IDLE, Job
from xipc.sharing.importing.booking import book
from xipc.sharing.importing.client import Connection
from xipc.sharing.importing.ties import ties_of
from xipc.sharing.protocol import messages


class WarmImports(ext.Importer):
    """A device's imports in C from one exporter. They keep the connection open until all end."""

    def __init__(
        self,
        home: Context,
        connection: Connection,
        table: ext.Table,
        exchange: ext.Exchange,
    ) -> None:
        self.home, self.connection, self.table = home, connection, table
        self._exchange = exchange
        self.mappings: dict[int, ext.MappedRegion] = {}
        retirer = home.reaper.retirer
        super().__init__(
            table=table,
            context=home,
            device=home.dlpack_device,
            exchange=exchange,
            retirer=retirer.queue,
            mappings=self.mappings,
        )
        retirer.when_dropped(self, {}, partial(connection.done, user := object()))
        connection.use(user)

    def book(self, claimed: ext.Claim, stream: StreamRef | None) -> object:
        return book(self.home, self.connection, claimed, stream)

    def tie(
        self, owner: object, grant: bytes, mappings: list[ext.MappedRegion], tensors: list[AnyArray]
    ) -> None:
        """`mappings` are those of the grant's regions, and `tensors` its leaves."""
        manifest = messages.MANIFEST.decode(messages.GRANT.decode(grant).manifest)
        for tie in ties_of(manifest):
            mapping = mappings[tie.region]
            device = CPU if mapping.on_host else self.home.dlpack_device
            whole = self._exchange.make(owner, mapping.address + tie.low, device, tie.whole)
            views = [(tensors[leaf], offset) for leaf, offset in tie.offsets.items()]
            frameworks.named("torch").tie(views, whole)


@fork.per_process
def importers_of(home: Context) -> dict[str, WarmImports]:
    """The device's `WarmImports`, by the stem of their exporter's handles."""
    return {}


def remember(
    home: Context,
    connection: Connection,
    stem: str,
    exchange: ext.Exchange,
    mapped: Iterable[tuple[messages.Region, Block]],
) -> None:
    """Give C these mappings for later imports of handles that begin with `stem`."""
    if (table := connection.table) is None:
        return
    importers = importers_of(home)
    with connection.mapping:
        warm = importers.get(stem)
        if warm is None or warm.table is not table:
            warm = WarmImports(home, connection, table, exchange)
            connection.warm_mappings[id(warm)] = warm.mappings
            home.reaper.start(_cool(importers, stem, warm))
            importers[stem] = warm
        for region, block in mapped:
            host_ptr = block.memory.host_ptr
            # A pinned tensor must outlast the GPU's current streams, which C does not look for.
            pinned = block.kind.name == PINNED.name and block.context.dlpack_device != CPU
            if not (region.readonly or pinned) and (host_ptr or block.context is home):
                ptr = host_ptr or block.memory.ptr
                warm.mappings[region.id] = ext.MappedRegion(
                    region=region,
                    block=block,
                    address=ptr,
                    nbytes=region.nbytes,
                    on_host=bool(host_ptr),
                )


def _cool(importers: dict[str, WarmImports], stem: str, warm: WarmImports) -> Job:
    connection = warm.connection
    try:
        yield IDLE / 2
        while warm.mappings and not connection.lost:
            _drop_unused(warm.mappings)
            yield IDLE / 2 if warm.mappings else 0
    finally:
        with connection.mapping:
            warm.mappings.clear()
            del connection.warm_mappings[id(warm)]
            if importers.get(stem) is warm:
                del importers[stem]


def _drop_unused(mappings: dict[int, ext.MappedRegion]) -> None:
    """Let go of those that no import has used since the last call."""
    for region, mapping in mappings.copy().items():
        if not mapping.used:
            book_imports()  # a booked lease leaves its mapping in the idle cache when it ends
            mappings.pop(region, None)
        mapping.used = False
