"""Giving back, now, the memory that xipc would keep for another second in case it is wanted."""

import threading
from collections.abc import Callable, Container

from xipc._native import ext
from xipc.memory import private, segments
from xipc.runtime.block import being_freed
from xipc.runtime.context import Context
from xipc.runtime.deadline import Awaited, Deadline
from xipc.runtime.lifetime import StreamRef
from xipc.sharing.exporting.adopted import adopted
from xipc.sharing.exporting.server import local_servers
from xipc.sharing.exporting.session import open_sessions
from xipc.sharing.importing.client import open_connections
from xipc.sync.stream import spare_streams


def empty(context: Context, deadline: Deadline, importers: Container[object] | None = None) -> None:
    """With `importers`, only those sessions are asked to unmap."""
    reaper, default = context.reaper, StreamRef(context)

    def after(queue: Callable[[Callable[[], object]], object], awaited: Awaited) -> None:
        queue((reached := threading.Event()).set)
        deadline.poll(reached.is_set, awaited)

    def after_the_retirer() -> None:
        streams = spare_streams() | {default.key: default}
        after(lambda call: reaper.retirer.after(streams, call), "the default stream's work")

    segments.collect()
    asked = [each for each in open_sessions() if importers is None or each in importers]
    unmapped = [(session.program, session.evict_all()) for session in asked]
    after_the_retirer()  # imports that were dropped have ended, and their mappings are idle
    for server in list(local_servers().values()):
        reaper.soon(server.exports.forgotten.revoke_now)
    after(reaper.soon, "clean-up")
    adopted().clear()
    private.give_back_unused()
    for connection in open_connections():
        connection.drop_idle_mappings()
    for program, done in unmapped:
        deadline.poll(done, f"{program} to unmap what it no longer uses")
    after_the_retirer()  # what an ended export had held is dropped too
    after(reaper.soon, "clean-up")
    freeing = being_freed().copy()
    deadline.poll(lambda: freeing.isdisjoint(being_freed().copy()), _what_holds_up_frees)
    reaper.when_no_stream_waits(context.trim)
    after(reaper.when_no_stream_waits, _what_holds_up_frees)


def _what_holds_up_frees() -> str:
    if ext.driver_may_stall():
        return "the driver to finish a free"
    if not ext.unless_streams_wait(lambda: None):
        return "frees, which are put off while a stream of this process waits for a signal"
    busy = ", ".join(session.program for session in open_sessions() if session.evicting)
    return f"{busy} to unmap what was dropped here" if busy else "clean-up"
