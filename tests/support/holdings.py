"""Arrays in a holding, as a channel, a queue or a subscriber makes them."""

import contextlib
import multiprocessing

from xipc._native import ext
from xipc.contract.peer import DEADLINE
from xipc.memory import frameworks, private
from xipc.memory.layout import parse_layout
from xipc.runtime.lifetime import StreamRef


def array_of(holding, framework, shape, dtype):
    maker = framework and frameworks.named(framework)
    route = ext.Route(
        maker, holding.stream, False, maker and maker.plain_from_dlpack(holding.stream.context)
    )
    return ext.make_arrays(holding, route, (parse_layout(shape, dtype),), (0,), None)[0]


def private_array(dev, framework, shape=4, dtype="float32"):
    """Returns a new private holding, and its one array."""
    holding = private.holding_of(parse_layout(shape, dtype).nbytes, StreamRef(dev._context))
    return holding, array_of(holding, framework, shape, dtype)


def reserved_holdings():
    return [holding for holding in ext.reached_holdings() if holding.reserved]


def ends_of(dev, way, name=None):
    """What sends by a new channel or queue, and the call that receives."""
    if way == "channel":
        return dev.sender(name or way, 1 << 16), dev.receiver(name or way).recv
    queue = dev.queue(name or way, create=True, nbytes=1 << 20)
    return queue, queue.get


class Reservation(contextlib.ExitStack):
    """Of a 2 by 2 array. It notes whether an alias was left, and receives the message."""

    def __init__(self, sender, receive, framework, dtype="float32"):
        super().__init__()
        self._reservation = sender.reserve((2, 2), dtype, framework=framework, timeout=DEADLINE)
        self._receive = receive

    def __enter__(self):
        earlier = reserved_holdings()
        out = self._reservation.__enter__()
        self.push(self._afterwards)
        self.push(self._reservation)
        (self._holding,) = (each for each in reserved_holdings() if each not in earlier)
        return out

    def _afterwards(self, *exc_info):
        self.copied = self._holding.tokens > 0
        del self._holding
        with self._receive("torch", DEADLINE) as message:
            self._data = message.data

    @property
    def received(self):
        return self._data.tolist()


def in_a_child(call, *args):
    """Forks. The function returned makes the child call `call`, and gives the result."""
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()

    def run():
        if theirs.poll(DEADLINE):
            theirs.send(call(*args))

    (child := forking.Process(target=run, daemon=True)).start()
    args = call = None

    def finish():
        ours.send(None)
        assert ours.poll(DEADLINE)
        child.join(DEADLINE)
        return ours.recv()

    return finish
