"""Which kinds of memory cross between two processes that are kept apart."""

import xipc
from xipc.contract.peer import Peer
from xipc.contract.probes import filled


def try_each_kind(dev: xipc.Device, owner: Peer, user: Peer) -> str:
    """Each must work, or name one that does. Returns a line for the run's figures."""
    working, refused = [], {}
    for kind in (kind.name for kind in dev.kinds.values() if kind.exportable):
        buffer = owner.run(filled, owner.dev, b"outside", kind)
        try:
            imported = user.dev.import_(owner.dev.export(buffer))
        except xipc.InvalidHandleError as error:
            refused[kind] = str(error)
            continue
        imported.write(b" in")
        assert buffer.read() == b" inside"
        working.append(kind)
    assert {"pinned", "signal"} <= set(working)
    for message in refused.values():
        assert any(f'kind="{kind}"' in message for kind in working), message
    return f"{', '.join(working)} work; {', '.join(refused) or 'none'} refused"
