"""Turning a read-only import into this process's own memory, at the same addresses.

Graphs, compiled code and other libraries' pointers then stay valid, as they do not for a copy.
"""

from collections.abc import Iterable
from functools import partial
from typing import cast

from xipc.backend import VirtualMemory
from xipc.memory.storage import Storage
from xipc.runtime import readonly
from xipc.runtime.block import Block
from xipc.runtime.interrupts import uninterrupted
from xipc.runtime.lifetime import Lifetime, StreamRef
from xipc.sharing.importing.lease import Lease


def let_go_of_leases(storages: Iterable[Storage]) -> None:
    """Their mappings alone hold the memory from now on, so its exporter must never reuse it.

    They must be all of one import, and the only import of that memory here.
    """
    for storage in storages:
        block, lease = cast(Block, storage.block), storage.lease
        if isinstance(lease, Lease):
            with lease.connection.mapping:
                for key in [key for key, each in lease.connection.mapped.items() if each is block]:
                    del lease.connection.mapped[key]
            lifetime = Lifetime(storage.context.reaper, block)
            lifetime.streams.update(storage.streams())
            block.origin, storage.lifetime, storage.lease = 0, lifetime, None


def make_own(storage: Storage) -> None:
    """No stream may be using it. If memory runs out, it stays as it was."""
    context, memory = storage.context, cast(Block, storage.block).memory
    assert isinstance(memory, VirtualMemory) and storage.lease is None
    stream = StreamRef(context)

    def copy(dst: int, src: int, nbytes: int) -> None:
        context.driver.copy(dst, src, nbytes, stream.handle)
        stream.synchronize()

    def exchange() -> None:
        context.with_retry(partial(memory.exchange_for_a_copy, copy))
        readonly.remove(memory)
        storage.readonly = False

    if storage.readonly:
        uninterrupted(exchange)
