"""Arrays in a holding, as a channel, a queue or a subscriber makes them."""

import multiprocessing

from xipc._native import ext
from xipc.contract.peer import DEADLINE
from xipc.memory import frameworks, private
from xipc.memory.layout import parse_layout
from xipc.runtime.lifetime import StreamRef


def array_of(holding, framework, shape, dtype):
    maker = framework and frameworks.named(framework)
    route = ext.Route(maker, maker and maker.exchange, holding.stream, False)
    return holding.arrays(route, (parse_layout(shape, dtype),), (0,), None)[0]


def private_array(dev, framework, shape=4, dtype="float32"):
    """Returns a new private holding, and its one array."""
    holding = private.holding_of(parse_layout(shape, dtype).nbytes, StreamRef(dev._context))
    return holding, array_of(holding, framework, shape, dtype)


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
