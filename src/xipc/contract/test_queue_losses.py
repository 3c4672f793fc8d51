"""An item that its consumer does not finish comes again, and one that is lost is an error."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import MOMENT, eventually, held_stream, hold
from xipc.contract.queues import (
    KIB,
    ask,
    create_and_join,
    is_accounted_for,
    is_empty,
    number_in,
    payload,
    put,
    take,
)
from xipc.contract.waits import still_waiting
from xipc.queue import leaving, owner


def in_a_with(q: xipc.Queue, work: Callable[[], object]) -> None:
    with q.get(timeout=WAIT):
        work()


def in_a_loop(q: xipc.Queue, work: Callable[[], object]) -> None:
    for _ in enumerate(q.items(timeout=WAIT)):
        work()
        break


def in_an_async_loop(q: xipc.Queue, work: Callable[[], object]) -> None:
    async def main() -> None:
        async for _ in q.items(timeout=WAIT):
            work()
            return

    asyncio.run(main())


def in_a_batch(q: xipc.Queue, work: Callable[[], object]) -> None:
    with q.get_many(1, timeout=WAIT):
        work()


def in_a_batchs_loop(q: xipc.Queue, work: Callable[[], object]) -> None:
    for item in q.get_many(1, timeout=WAIT):
        assert item.data is not None
        work()


def through_a_generator(q: xipc.Queue, work: Callable[[], object]) -> None:
    """As with `tqdm(q)`."""
    for _ in (item for item in (item for item in q.items(timeout=WAIT))):
        work()
        break


def through_a_generator_and_a_with(q: xipc.Queue, work: Callable[[], object]) -> None:
    def arrays() -> Iterator[object]:
        with q.get(timeout=WAIT) as item:
            yield item.data

    for _ in arrays():
        with suppress(ValueError):
            work()
        return


def between_generators(q: xipc.Queue, work: Callable[[], object]) -> None:
    def results() -> Iterator[object]:
        for _ in (item for item in q.items(timeout=WAIT)):
            yield work()

    next(results())


def in_a_comprehension(q: xipc.Queue, work: Callable[[], object]) -> None:
    [work() for _ in islice(q.items(timeout=WAIT), 1)]


def by_a_bare_name(q: xipc.Queue, work: Callable[[], object]) -> None:
    item = q.get(timeout=WAIT)
    assert item.data is not None
    work()


HIDDEN = [through_a_generator, through_a_generator_and_a_with, between_generators]
HIDDEN += [in_a_comprehension, by_a_bare_name]
"""In these, Python keeps the exception from the item."""
WAYS = [in_a_with, in_a_loop, in_an_async_loop, in_a_batch, in_a_batchs_loop]


def run_out_of_memory() -> None:
    raise MemoryError("no room")


def press_ctrl_c() -> None:
    raise KeyboardInterrupt


@pytest.mark.asan
@pytest.mark.parametrize("consume", WAYS + HIDDEN)
def test_an_item_comes_again_until_its_consumer_finishes(dev: Device, consume: Any) -> None:
    q = dev.queue("q", create=True, nbytes=4 * KIB, retries=3)
    put(dev, q, 1), put(dev, q, 2)  # type: ignore[func-returns-value]
    with suppress(MemoryError):
        consume(q, run_out_of_memory)
    eventually(lambda: q.stats().redelivered == 1, "it is back")
    try:
        consume(q, press_ctrl_c)
    except KeyboardInterrupt as error:
        assert not error.args
    eventually(lambda: q.stats().redelivered == 2, "it is back")
    with q.get(timeout=WAIT) as item:
        assert (number_in(dev, item), item.attempt) == (1, 3)
    consume(q, int)
    eventually(lambda: is_empty(q), "all the room is free")
    assert (q.stats().done, q.stats().redelivered, q.stats().failed) == (2, 2, 0)


@pytest.mark.parametrize("consume", WAYS)
def test_a_request_fails_at_once_with_the_exceptions_text(dev: Device, consume: Any) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    request = ask(dev, q, 1)
    with suppress(MemoryError):
        consume(q, run_out_of_memory)
    with pytest.raises(xipc.RequestFailedError, match="MemoryError: no room"):
        request.result(timeout=WAIT)
    assert (q.stats().failed, q.poll()) == (1, None)


@pytest.mark.parametrize("how", ["close", "exit"])
def test_an_item_comes_again_if_its_consumer_leaves(dev: Device, peer: Peer, how: str) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB)
    put(dev, q, 1), put(dev, q, 2)  # type: ignore[func-returns-value]
    _consumed, _held = theirs.get(timeout=WAIT).data, theirs.get(timeout=WAIT)
    theirs.close() if how == "close" else peer.exit()
    with q.get(timeout=WAIT) as item:
        assert (number_in(dev, item), item.attempt) == (2, 2)
    eventually(lambda: q.stats().done == 2, "both are done")


def drain_unreleased(q: xipc.Queue, how: str) -> object:
    def one_by_one() -> object:
        try:
            while True:
                item = q.get(timeout=MOMENT)
                assert item.data is not None
        except xipc.WaitTimeoutError:
            if how == "raise":
                raise
        if how == "close":
            q.close()
        return item

    def in_batches() -> object:
        while True:
            items = q.get_many(2, timeout=MOMENT)
            for item in items:
                assert item.data is not None

    def in_unnamed_batches() -> object:
        while True:
            for item in q.get_many(2, timeout=MOMENT):
                assert item.data is not None

    async def in_a_task() -> None:
        while True:
            item = await q.get_async(timeout=MOMENT)
            assert item.data is not None

    async def supervise() -> None:
        with suppress(xipc.WaitTimeoutError):
            await in_a_task()

    with suppress(xipc.WaitTimeoutError):
        if how == "await":
            return asyncio.run(supervise())
        return {"batch": in_batches, "unnamed": in_unnamed_batches}.get(how, one_by_one)()
    return None


@pytest.mark.parametrize("how", ["raise", "await", "batch", "unnamed", "close", "exit"])
def test_the_last_item_of_a_loop_that_never_releases_is_done(
    dev: Device, peer: Peer, how: str
) -> None:
    q, theirs = create_and_join(dev, peer.dev, 4 * KIB)
    put(dev, q, 1), put(dev, q, 2)  # type: ignore[func-returns-value]
    _held = peer.run(drain_unreleased, theirs, how)
    if how == "exit":
        assert peer.exit() == 0
    eventually(lambda: not q.stats().held, "both have ended")
    assert (q.stats().done, q.stats().redelivered) == (2, 0)


def take_a_pair(q: xipc.Queue) -> None:
    first = q.get(timeout=WAIT)
    assert first.data is not None
    _second = q.get(timeout=0)


def gather_as_it_goes(q: xipc.Queue) -> None:
    items = []
    while True:
        items.append(item := q.get(timeout=MOMENT))
        assert item.data is not None


def gather(q: xipc.Queue) -> None:
    items = []
    while True:
        item = q.get(timeout=MOMENT)
        items.append(item)
        assert item.data is not None


def gather_batches(q: xipc.Queue) -> None:
    items: list[xipc.Item] = []
    while True:
        batch = q.get_many(2, timeout=MOMENT)
        items += [item for item in batch if item.data is not None]


def skip_to_the_newest(q: xipc.Queue) -> None:
    try:
        while True:
            item = q.get(timeout=MOMENT)
            assert item.meta is not None
    except xipc.WaitTimeoutError:
        assert item.data is not None
        raise


@pytest.mark.parametrize(
    "consume", [take_a_pair, gather_as_it_goes, gather, gather_batches, skip_to_the_newest]
)
def test_an_item_that_is_still_to_be_used_comes_again_if_the_next_get_fails(
    dev: Device, consume: Any
) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    put(dev, q, 1)
    with suppress(xipc.WaitTimeoutError):
        consume(q)
    eventually(lambda: not q.stats().held, "it has ended")
    assert (q.stats().redelivered, q.stats().done) == (1, 0)


def test_an_item_that_runs_out_of_retries_is_the_owners_error(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=KIB, retries=1)
    put(dev, q, 1)
    for _ in range(2):
        with suppress(MemoryError):
            in_a_loop(q, run_out_of_memory)
    assert (q.poll(), q.stats().lost, is_accounted_for(q.stats())) == (None, 1, True)
    with pytest.raises(xipc.PeerLostError, match=r"'q' has lost items: 1 item.*after 2 attempt"):
        q.close()


def test_a_loss_hides_no_exception(dev: Device) -> None:
    with pytest.raises(MemoryError), dev.queue("q", create=True, nbytes=4 * KIB, retries=0) as q:
        put(dev, q, 1), put(dev, q, 2)  # type: ignore[func-returns-value]
        in_a_with(q, run_out_of_memory)


def test_a_closing_owner_waits_for_the_first_consumer(dev: Device, peer: Peer) -> None:
    q, theirs = dev.queue("q", create=True, nbytes=KIB), peer.dev
    put(dev, q, 1)
    with still_waiting(q.close) as closing:
        assert peer.run(take, theirs, theirs.queue("q")) == 1
        closing.result(WAIT)


def be_brief() -> None:
    vars(owner).update(GRACE=MOMENT, PATIENCE=MOMENT)
    vars(leaving).update(GRACE=MOMENT, PATIENCE=4 * MOMENT)


@pytest.fixture
def hasty(peer: Peer) -> Peer:
    peer.run(be_brief)
    return peer


def test_items_that_nobody_comes_for_are_an_error_at_the_close(hasty: Peer) -> None:
    q = hasty.dev.queue("q", create=True, nbytes=KIB)
    put(hasty.dev, q, 1)
    with pytest.raises(xipc.PeerLostError, match=r"1 item\(s\) were not taken, as no consumer"):
        hasty.dev.close()
    assert hasty.exit() == 0, "it has been told once"


@pytest.mark.parametrize("how", ["open", "dropped", "left by its last member"])
def test_items_that_nobody_comes_for_are_an_error_at_exit(
    dev: Device, hasty: Peer, how: str
) -> None:
    q = hasty.dev.queue("q", create=True, nbytes=KIB)
    put(hasty.dev, q, 1)
    if how == "dropped":
        del q
        hasty.collect()
    elif how != "open":
        with dev.queue("q"):
            q.close()
    assert (hasty.exit(), hasty.output().count("1 item(s) were not taken")) == (1, 1)


def test_the_last_consumer_may_decline_what_is_left(dev: Device, hasty: Peer) -> None:
    owned, q = create_and_join(hasty.dev, dev, 4 * KIB)
    for number in range(3):
        put(hasty.dev, owned, number)
    with q:
        take(dev, q)
        _unfinished = q.get(timeout=WAIT)
    put(hasty.dev, owned, 3)
    with pytest.raises(xipc.PeerLostError, match=r": 2 item\(s\) were not taken"):
        owned.close()  # the unfinished one, and the later one


@pytest.mark.usefixtures("lasting_memory")
def test_the_last_member_answers_for_an_owner_that_has_exited(dev: Device, hasty: Peer) -> None:
    owned, q = create_and_join(hasty.dev, dev, 4 * KIB, retries=0)
    idle = dev.queue("q")
    put(hasty.dev, owned, 1), put(hasty.dev, owned, 2)  # type: ignore[func-returns-value]
    owned.close()
    assert hasty.exit() == 0
    _unfinished = q.get(timeout=WAIT)
    with suppress(KeyError), q:
        raise KeyError
    with pytest.raises(xipc.PeerLostError, match=r"1 item.*its last member; 1 item.*given up"):
        idle.close()


def test_a_producer_hears_of_the_items_that_died_with_the_owner(dev: Device, peer: Peer) -> None:
    _owned, q = create_and_join(peer.dev, dev, KIB)
    put(dev, q, 1)
    peer.kill()
    eventually(q._checked().has_failed, "its death is noticed")
    with pytest.raises(xipc.PeerLostError, match="1 that this process put were not taken"):
        q.close()


def put_slowly(dev: Device, count: int) -> xipc.Queue:
    """Its stream writes one item every other moment."""
    q, source = dev.queue("q"), payload(dev, 1)
    stream, gate = held_stream(dev)
    for number in range(1, count + 1):
        hold(dev, stream, gate, number)
        q.put(source, 1, stream=stream)
        (timer := threading.Timer(2 * MOMENT * number, gate.set, [number])).daemon = True
        timer.start()
    return q


@pytest.mark.parametrize("how", ["close", "exit", "drop"])
def test_leaving_waits_while_its_stream_makes_progress(dev: Device, hasty: Peer, how: str) -> None:
    q = dev.queue("q", create=True, nbytes=4 * KIB)
    theirs = hasty.run(put_slowly, hasty.dev, 3)
    if how == "close":
        theirs.close()
        hasty.kill()
    else:
        theirs = None if how == "drop" else theirs
        hasty.collect()
        assert hasty.exit() == 0
    assert [take(dev, q) for _ in range(3)] == [1] * 3


def test_a_stream_that_makes_no_progress_is_an_error(dev: Device, hasty: Peer) -> None:
    q, theirs = create_and_join(dev, hasty.dev, KIB)
    source = payload(hasty.dev, 1)
    stream, gate = hasty.run(held_stream, hasty.dev)
    theirs.put(source, 1, stream=stream)
    with pytest.raises(xipc.WaitTimeoutError, match="stream to write 1 more item"):
        theirs.close()
    gate.set(1)
    assert take(dev, q) == 1
