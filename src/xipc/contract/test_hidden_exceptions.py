"""An exception counts even if a task or a pool stores it, or a generator hides it."""

import asyncio
import gc
import multiprocessing
import sys
import threading
import traceback
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, aclosing, closing, contextmanager, suppress
from functools import cache, partial
from multiprocessing.pool import ThreadPool
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, WAIT
from xipc.contract.probes import MOMENT, eventually
from xipc.contract.queues import KIB, ask, put
from xipc.contract.test_channel_losses import be_impatient
from xipc.contract.test_queue_losses import run_out_of_memory

Work = Callable[[], object]
Arrays = Callable[[xipc.Queue], Generator[object]]


def handle(item: xipc.Item, work: Work) -> None:
    assert item.data is not None
    work()


def in_a_pool(call: Callable[..., object], *arguments: object) -> None:
    with ThreadPoolExecutor(1) as pool:
        pool.submit(call, *arguments)


def run_and_store(task: Callable[[], Awaitable[None]]) -> None:
    async def main() -> None:
        await asyncio.gather(task(), return_exceptions=True)

    asyncio.run(main())


def in_a_task(call: Callable[..., object], *arguments: object) -> None:
    async def task() -> None:
        call(*arguments)

    run_and_store(task)


def in_a_thread_pool(call: Callable[..., object], *arguments: object) -> None:
    with ThreadPool(1) as pool:
        pool.apply_async(call, arguments).wait(WAIT)


def appended(call: Callable[..., object], *arguments: object) -> None:
    errors = []
    try:
        call(*arguments)
    except MemoryError as error:
        errors.append(error)
    errors.clear()


def in_a_cycle(call: Callable[..., object], *arguments: object) -> None:
    try:
        call(*arguments)
    except MemoryError as error:
        _last = error


@contextmanager
def tracing(tracer: Any) -> Generator[None]:
    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(before)


def traced(call: Callable[..., object], *arguments: object) -> None:
    def tracer(*event: object) -> Any:
        return tracer

    with tracing(tracer):
        appended(call, *arguments)


STORES = (in_a_pool, in_a_task, in_a_thread_pool, appended, in_a_cycle, traced)


def unread(q: xipc.Queue, work: Work) -> None:
    _item = q.get(timeout=WAIT)
    work()


def from_a_helper(q: xipc.Queue, work: Work) -> None:
    _items = [(lambda: q.get(timeout=WAIT))()]
    work()


def with_a_stored_exception(q: xipc.Queue, work: Work) -> None:
    """Its frame outlives it even if it returns."""
    item, errors = q.get(timeout=WAIT), []
    try:
        raise KeyError
    except KeyError as error:
        errors.append(error)
    handle(item, work)


def in_a_generator(q: xipc.Queue, work: Work) -> None:
    def results() -> Generator[object]:
        item = q.get(timeout=WAIT)
        handle(item, work)
        yield None

    list(results())


def tidily(q: xipc.Queue, work: Work) -> Generator[object]:
    try:
        item = q.get(timeout=WAIT)
        handle(item, int)
        work()
        yield None
    except GeneratorExit:
        raise
    finally:
        q.stats()


def listed(store: Callable[..., None], q: xipc.Queue, work: Work) -> None:
    """No function of the user's is ended, apart from the generator."""
    store(list, tidily(q, work))


def left_early(q: xipc.Queue, work: Work) -> None:
    for _ in tidily(q, work):
        break


def closed_early(q: xipc.Queue, work: Work) -> None:
    with closing(tidily(q, work)) as generator:
        next(generator)


def until_a_last_item(q: xipc.Queue, work: Work) -> None:
    class Items:
        def __iter__(self) -> Any:
            return self

        def __next__(self) -> None:
            item = q.get(timeout=WAIT)
            handle(item, work)
            raise StopIteration

    list(Items())


def resumed(q: xipc.Queue, work: Work) -> None:
    async def task() -> None:
        item = await q.get_async(timeout=WAIT)
        assert item.data is not None
        await asyncio.sleep(0)
        work()

    run_and_store(task)


def read_too_late(item: xipc.Item, work: Work) -> None:
    work()
    assert item.data is not None


def handed_to_a_pool(q: xipc.Queue, work: Work) -> None:
    dropped = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(dropped.wait, WAIT)
        pool.submit(read_too_late, q.get(timeout=WAIT), work)
        dropped.set()


def taken_for_a_task(q: xipc.Queue, work: Work) -> None:
    async def task() -> None:
        read_too_late(await asyncio.to_thread(q.get, timeout=WAIT), work)

    run_and_store(task)


def as_an_argument(store: Callable[..., None], q: xipc.Queue, work: Work) -> None:
    store(handle, q.get(timeout=WAIT), work)


def handed_on(store: Callable[..., None], q: xipc.Queue, work: Work) -> None:
    item = q.get(timeout=WAIT)
    store(handle, item, work)
    gc.collect()  # the exception goes before the item


def after_a_step_in_a_pool(q: xipc.Queue, work: Work) -> None:
    async def task() -> None:
        item = await q.get_async(timeout=WAIT)
        await asyncio.to_thread(handle, item, int)
        work()

    run_and_store(task)


def in_a_cancelled_task(q: xipc.Queue, work: Work) -> None:
    async def task() -> None:
        _batch = await q.get_many_async(1, timeout=WAIT)
        if work is run_out_of_memory:
            running.cancel()
        await asyncio.sleep(0)

    with asyncio.Runner() as runner:
        running = runner.get_loop().create_task(task())
        runner.run(asyncio.wait([running]))


async def by_a_loop(q: xipc.Queue) -> AsyncGenerator[object]:
    async for item in q.items(timeout=WAIT):
        yield item.data


async def by_a_with(q: xipc.Queue) -> AsyncGenerator[object]:
    with await q.get_async(timeout=WAIT) as item:
        yield item.data


async def by_a_name(q: xipc.Queue) -> AsyncGenerator[object]:
    item = await q.get_async(timeout=WAIT)
    yield item.data


async def nested(q: xipc.Queue) -> AsyncGenerator[object]:
    async for array in by_a_loop(q):
        yield array


def handled_around(arrays: Callable[[xipc.Queue], AsyncGenerator[object]]) -> Any:
    async def main(q: xipc.Queue, work: Work) -> None:
        with suppress(MemoryError):
            async for _ in arrays(q):
                work()
                break
        await asyncio.sleep(MOMENT)  # the loop closes the generator

    return pytest.param(lambda q, work: asyncio.run(main(q, work)), id=arrays.__name__)


def over_a_named_generator(q: xipc.Queue, work: Work) -> None:
    async def main() -> None:
        arrays = by_a_loop(q)
        async for _ in arrays:
            work()
            break

    with suppress(MemoryError):
        asyncio.run(main())


def just_before_the_loop_stops(q: xipc.Queue, work: Work) -> None:
    async def main() -> None:
        with suppress(MemoryError):
            async for _ in nested(q):
                work()
                break

    asyncio.run(main())


def with_aclosing(q: xipc.Queue, work: Work) -> None:
    async def main() -> None:
        with suppress(MemoryError):
            async with aclosing(by_a_with(q)) as arrays:
                await anext(arrays)
                work()

    asyncio.run(main())


def with_closing(q: xipc.Queue, work: Work) -> None:
    def consume() -> None:
        with closing(from_a_loop(q)) as arrays:
            next(arrays)
            work()

    with suppress(MemoryError):
        consume()


def in_a_context_manager(q: xipc.Queue, work: Work) -> None:
    with suppress(MemoryError), contextmanager(from_a_name)(q):
        work()


def aclosed_finally(q: xipc.Queue, work: Work) -> None:
    async def main() -> None:
        arrays = by_a_loop(q)
        with suppress(MemoryError):
            try:
                await anext(arrays)
                work()
            finally:
                await arrays.aclose()

    asyncio.run(main())


def with_its_frames_cleared(q: xipc.Queue, work: Work) -> None:
    try:
        handle(q.get(timeout=WAIT), work)
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)


def from_a_loop(q: xipc.Queue) -> Generator[object]:
    for item in q.items(timeout=WAIT):
        yield item.data


def from_a_name(q: xipc.Queue) -> Generator[object]:
    item = q.get(timeout=WAIT)
    yield item.data


def from_another(q: xipc.Queue) -> Generator[object]:
    for array in from_a_name(q):
        yield [array]


def looped_over(arrays: Arrays, q: xipc.Queue, work: Work) -> None:
    with suppress(MemoryError):
        for _ in arrays(q):
            work()
            break


def named(arrays: Arrays, q: xipc.Queue, work: Work) -> None:
    generator = arrays(q)
    next(generator)
    work()


def closed_finally(arrays: Arrays, q: xipc.Queue, work: Work) -> None:
    generator = arrays(q)
    try:
        next(generator)
        work()
    finally:
        generator.close()


def closed_by_a_stack(arrays: Arrays, q: xipc.Queue, work: Work) -> None:
    generator = arrays(q)
    with ExitStack() as stack:
        stack.callback(generator.close)
        next(generator)
        work()


def in_a_handler(arrays: Arrays, q: xipc.Queue, work: Work) -> None:
    try:
        raise KeyError
    except KeyError:
        looped_over(arrays, q, work)


def handled(call: Callable[..., object], *arguments: object) -> None:
    with suppress(MemoryError):
        call(*arguments)


JOBS: dict[str, Callable[..., None]] = {
    **{
        job.__name__: job
        for job in (unread, from_a_helper, with_a_stored_exception, in_a_generator)
    },
    **{job.__name__: job for job in (left_early, closed_early, until_a_last_item)},
    **{arrays.__name__: partial(named, arrays) for arrays in (from_a_loop, from_a_name)},
}


def outcome(q: xipc.Queue) -> tuple[int, int]:
    gc.collect()
    eventually(lambda: not q.stats().held, "it has ended")
    return q.stats().done, q.stats().redelivered


@pytest.mark.parametrize(
    "consume",
    [
        *(
            pytest.param(partial(store, job), id=f"{store.__name__}-{name}")
            for store in STORES
            for name, job in JOBS.items()
        ),
        *(
            pytest.param(partial(way, store), id=f"{way.__name__}-{store.__name__}")
            for way in (as_an_argument, handed_on, listed)
            for store in STORES
        ),
        pytest.param(partial(traced, resumed), id="traced-resumed"),
        *(handed_to_a_pool, taken_for_a_task, after_a_step_in_a_pool, in_a_cancelled_task),
        *map(handled_around, (by_a_loop, by_a_with, by_a_name, nested)),
        *(over_a_named_generator, just_before_the_loop_stops, with_aclosing, with_closing),
        *(in_a_context_manager, aclosed_finally, with_its_frames_cleared),
        *(
            pytest.param(partial(handled, loop, arrays), id=f"{loop.__name__}-{arrays.__name__}")
            for loop in (looped_over, named, closed_finally, closed_by_a_stack, in_a_handler)
            for arrays in (from_a_loop, from_a_name, from_another)
        ),
    ],
)
@pytest.mark.parametrize("reconnect", [False, True])
def test_an_item_comes_again_only_if_its_consumer_has_raised(
    dev: Device, consume: Any, reconnect: bool
) -> None:
    q = _owner = dev.queue("q", create=True, nbytes=KIB)
    if reconnect:  # whose calls have more of xipc's own frames above them
        q = dev.queue("q", reconnect=True)
    put(dev, q, 1)
    consume(q, run_out_of_memory)
    assert outcome(q) == (0, 1)
    consume(q, int)
    assert outcome(q) == (1, 1)


@cache
def joined(backend: str) -> xipc.Queue:
    return xipc.open(backend).queue("q")


def consume_one(backend: str, work: Work) -> None:
    handle(joined(backend).get(timeout=WAIT), work)


@pytest.mark.parametrize("maker", ["futures", "multiprocessing"])
def test_an_item_comes_again_if_a_process_pools_job_has_raised(dev: Device, maker: str) -> None:
    q, context = dev.queue("q", create=True, nbytes=KIB), multiprocessing.get_context("spawn")
    put(dev, q, 1)
    with ExitStack() as stack:
        pool: Any = stack.enter_context(
            ProcessPoolExecutor(1, context) if maker == "futures" else context.Pool(1)
        )

        def run(work: Work) -> None:
            if maker == "futures":
                pool.submit(consume_one, dev.backend, work).result(DEADLINE)
            else:
                pool.apply_async(consume_one, (dev.backend, work)).get(DEADLINE)

        with pytest.raises(MemoryError):
            run(run_out_of_memory)
        assert outcome(q) == (0, 1)
        run(int)
        assert outcome(q) == (1, 1)
        if maker == "multiprocessing":  # or its worker would be terminated
            pool.close()
            pool.join()


def test_an_item_that_was_a_jobs_argument_is_done(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    put(dev, q, 1)
    with ThreadPool(1) as pool:
        pool.apply_async(handle, (q.get(timeout=WAIT), int)).get(WAIT)
        assert outcome(q) == (1, 0)


def test_a_function_that_takes_an_item_keeps_its_tracer_and_frees_its_names(dev: Device) -> None:
    q, events = dev.queue("q", create=True, nbytes=KIB), []
    put(dev, q, 1)

    def consume() -> tuple[xipc.Item, Work]:
        name = {0}
        item = q.get(timeout=WAIT)
        return item, weakref.ref(name)

    def tracer(frame: Any, event: str, value: object) -> Any:
        if frame.f_code is not consume.__code__:
            return None
        events.append(event)
        return tracer

    with tracing(tracer):
        item, name = consume()
    assert events == ["call", "line", "line", "line", "return"]
    assert name() is None
    item.release()


def test_a_debugger_may_stop_tracing_a_function_that_has_taken_an_item(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    put(dev, q, 1)

    def consume() -> None:
        item = q.get(timeout=WAIT)
        handle(item, int)

    def tracer(frame: Any, event: str, value: object) -> Any:
        if event == "line" and frame.f_trace is not tracer:
            del frame.f_trace
        return tracer if frame.f_code is consume.__code__ else None

    with tracing(tracer):
        consume()
    assert outcome(q) == (1, 0)


def test_an_unread_item_is_done_only_if_its_taker_drops_it(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    put(dev, q, 1)
    in_a_pool(partial(q.get, timeout=WAIT))
    assert outcome(q) == (0, 1)
    q.get(timeout=WAIT)
    assert outcome(q) == (1, 1)


def test_a_receiver_that_has_timed_out_may_decline(dev: Device) -> None:
    def poll(rx: xipc.Receiver) -> None:
        rx.recv(timeout=0)

    with be_impatient(), dev.sender("frames", 8) as tx:
        rx = dev.receiver("frames")
        with suppress(xipc.WaitTimeoutError):
            poll(rx)
        tx.send(None)
        del rx
        eventually(lambda: not tx.receivers, "the sender has noticed")


def test_a_stored_exception_is_not_held_against_later_items(dev: Device) -> None:
    q, errors = dev.queue("q", create=True, nbytes=4 * KIB), []
    put(dev, q, 1), put(dev, q, 2)  # type: ignore[func-returns-value]

    def consume() -> None:
        handle(q.get(timeout=WAIT), int)

    for job in (run_out_of_memory, consume, consume):
        try:
            job()
        except MemoryError as error:
            errors.append(error)
    assert outcome(q) == (2, 0)


def test_a_request_fails_with_the_text_that_a_future_has_stored(dev: Device) -> None:
    q = dev.queue("q", create=True, nbytes=KIB)
    request = ask(dev, q, 1)
    as_an_argument(in_a_pool, q, run_out_of_memory)
    gc.collect()
    with pytest.raises(xipc.RequestFailedError, match="MemoryError: no room"):
        request.result(timeout=WAIT)


async def outlive_the_dispatcher(q: xipc.Queue) -> None:
    async def handler(item: xipc.Item, early: bool) -> None:
        if early:
            assert item.data is not None
            await asyncio.to_thread(handle, item, int)
            handled.set()
        await asyncio.wait([dispatching])
        assert early or item.data is not None

    async def dispatch() -> None:
        for early in (True, False):
            group.create_task(handler(await q.get_async(timeout=WAIT), early))
        await handled.wait()
        run_out_of_memory()

    handled = asyncio.Event()
    async with asyncio.TaskGroup() as group:
        dispatching = asyncio.create_task(dispatch())
        await asyncio.gather(dispatching, return_exceptions=True)


async def outlive_it_in_a_pool(q: xipc.Queue) -> None:
    def job(item: xipc.Item) -> None:
        handle(item, partial(reading.wait, WAIT))
        assert ended.wait(WAIT)

    def dispatch() -> None:
        for _ in range(2):
            pool.submit(job, q.get(timeout=WAIT))
        reading.wait(WAIT)
        run_out_of_memory()

    reading, ended = threading.Barrier(3), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        appended(dispatch)
        ended.set()


async def wait_for_a_third(q: xipc.Queue) -> None:
    async def consume() -> None:
        for timeout in (WAIT, WAIT, MOMENT):
            item = await q.get_async(timeout=timeout)
            assert item.data is not None

    await asyncio.gather(consume(), return_exceptions=True)


async def handle_a_time_out(q: xipc.Queue) -> None:
    async def consume() -> None:
        item = await q.get_async(timeout=WAIT)
        with suppress(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.sleep(WAIT)
        assert item.data is not None

    await asyncio.gather(consume(), consume())


async def recover(q: xipc.Queue) -> None:
    for releases in (True, False):
        item = await q.get_async(timeout=WAIT)
        await asyncio.gather(
            asyncio.to_thread(handle, item, run_out_of_memory), return_exceptions=True
        )
        item.release() if releases else handle(item, int)


@pytest.mark.parametrize(
    "main",
    [outlive_the_dispatcher, outlive_it_in_a_pool, wait_for_a_third, handle_a_time_out, recover],
)
def test_an_item_that_was_finished_is_done_whatever_else_has_failed(dev: Device, main: Any) -> None:
    q = dev.queue("q", create=True, nbytes=4 * KIB)
    put(dev, q, 1), put(dev, q, 2)  # type: ignore[func-returns-value]
    asyncio.run(main(q))
    assert outcome(q) == (2, 0)


@pytest.mark.parametrize("handed", [False, True])
@pytest.mark.parametrize("run", STORES)
def test_a_receiver_whose_exception_is_stored_has_declined_nothing(
    dev: Device, run: Any, handed: bool
) -> None:
    def receive(tx: xipc.Sender, work: Work, rx: xipc.Receiver | None) -> None:
        rx = rx or dev.receiver("frames")
        if handed:
            tx.send(None)
            rx.recv(timeout=WAIT).release()
        tx.send(None)
        work()

    def send(work: Work) -> None:
        with be_impatient(), dev.sender("frames", 8) as tx:
            run(receive, tx, work, dev.receiver("frames") if handed else None)
            gc.collect()
            eventually(lambda: not tx.receivers, "the sender has noticed")

    send(int)
    with pytest.raises(xipc.PeerLostError, match="no receiver took 1 of"):
        send(run_out_of_memory)


def test_a_receiver_that_reads_on_after_its_task_has_failed_may_decline(dev: Device) -> None:
    def join() -> None:
        receivers.append(dev.receiver("frames"))
        run_out_of_memory()

    receivers: list[xipc.Receiver] = []
    with be_impatient(), dev.sender("frames", 8) as tx:
        in_a_task(join)
        tx.send(None, 1), tx.send(None, 2)
        assert receivers.pop().recv(timeout=WAIT).meta == 1
        gc.collect()
        eventually(lambda: not tx.receivers, "the sender has noticed")
