"""Putting the importer's streams behind the exporter's work."""

from xipc.memory import frameworks
from xipc.memory.frameworks import Framework
from xipc.memory.storage import Storage
from xipc.memory.views import Reader
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline


class Ordering:
    """`reader` knows the stream that the user named, and each framework's current one."""

    def __init__(self, reader: Reader, framework: Framework | None, deadline: Deadline) -> None:
        self._reader, self._framework, self._deadline = reader, framework, deadline
        self._done: set[tuple[Context, bool]] = set()

    def order(self, storage: Storage) -> None:
        """Make the streams that will use it wait, and keep the import alive for their work.

        An import's storages share one lifetime, so this is needed once for a device's own memory,
        and once for its host memory.
        """
        if (place := (storage.context, storage.host_ptr is None)) in self._done:
            return
        self._done.add(place)
        reader, lifetime, framework = self._reader, storage.lifetime, self._framework
        if framework is not None and storage.host_ptr is not None and framework.name != "cupy":
            lifetime.wait(self._deadline)
            for current in frameworks.current_streams(storage.context):  # for copies to the GPU
                lifetime.track(current)
        elif not any(known.context is storage.context for known in storage.streams().values()):
            lifetime.use(reader.stream(storage.context, framework), self._deadline)
            if framework is not None and reader.given is not None:
                lifetime.track(framework.current_stream(storage.context))
        if reader.given is not None and reader.given.key not in lifetime.streams:
            lifetime.use(reader.given, self._deadline)
