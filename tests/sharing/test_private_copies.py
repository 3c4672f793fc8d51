"""The pools of memory for a reader's own copies."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xipc
from holdings import array_of, in_a_child
from in_peer import runs_in
from test_interrupts import at_step, ctrl_c
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import contents, eventually, filled, held_stream, is_allocated, pattern
from xipc.memory import private
from xipc.runtime.context import host
from xipc.runtime.lifetime import StreamRef
from xipc.sync.stream import ref_of


@pytest.fixture(params=["host", "cuda"])
def either(request, spawn):
    return spawn(request.param)


def take(nbytes):
    return private.holding_of(nbytes, StreamRef(host()))


def start_of(holding):
    return holding.memory.ptr + holding.offset


@runs_in("either")
def test_copies_of_any_size_are_aligned_and_apart(dev):
    stream, sizes = StreamRef(dev._context), [1, 255, 256, 257, 257, 70_001, (1 << 20) + 1] * 2
    sources = [filled(dev, pattern(size, seed)) for seed, size in enumerate(sizes)]
    copies = [private.copy_of(source.ptr, source.nbytes, stream) for source in sources]
    for seed, (size, copy) in enumerate(zip(sizes, copies, strict=True)):
        assert start_of(copy) % 256 == 0
        assert contents(dev, array_of(copy, None, size, "uint8")) == pattern(size, seed)
    assert private.copy_of(0, 0, stream).nbytes == 0


def test_a_piece_is_used_again_only_when_its_last_array_has_gone(dev):
    holding = take(12_345)
    ptr, view = start_of(holding), array_of(holding, "numpy", 8, "uint8")[4:]
    del holding
    assert start_of(take(12_345)) != ptr
    del view
    assert start_of(take(12_345)) == ptr


@runs_in("either")
def test_a_piece_never_goes_to_another_stream(dev):
    stream, gate = held_stream(dev)
    ptr = start_of(private.holding_of(64, ref_of(stream)))
    assert start_of(private.holding_of(64, StreamRef(dev._context))) != ptr
    assert start_of(private.holding_of(64, ref_of(stream))) == ptr
    gate.set(1)


@runs_in("either")
def test_idle_memory_is_given_back_and_memory_in_use_is_not(dev):
    stream = StreamRef(dev._context)
    idle, kept = (private.holding_of(size, stream) for size in (2 << 20, 3 << 20))
    ptr, kept_ptr = start_of(idle), start_of(kept)
    del idle
    eventually(lambda: not is_allocated(dev, ptr), "the idle piece is freed")
    del kept
    assert start_of(private.holding_of(3 << 20, stream)) == kept_ptr
    dev.empty_cache()
    assert not is_allocated(dev, kept_ptr)


@runs_in("peer")
def test_out_of_memory_says_what_is_kept_and_dropping_that_helps(dev):
    driver, live = dev._context.driver, []
    allocate = driver.allocate

    def at_most_three(*args):
        live[:] = [ptr for ptr in live if is_allocated(dev, ptr)]
        if len(live) == 3:
            raise xipc.DriverError("out of memory")
        live.append((memory := allocate(*args)).ptr)
        return memory

    driver.allocate = at_most_three
    kept = [take(1 << 20) for _ in range(3)]
    with pytest.raises(xipc.DriverError, match=f"3 earlier copies, in {3 << 20} bytes"):
        take(2 << 20)
    kept.pop()
    assert take(2 << 20).nbytes == 2 << 20


@runs_in("peer")
def test_threads_never_share_a_piece_while_the_pool_is_trimmed(dev):
    def work(number):
        for turn in range(300):
            arrays = [array_of(take(64), "numpy", 64, "uint8") for _ in range(3)]
            for array in arrays:
                array[...] = number
            if turn % 16 == number:
                private.give_back_unused()
            threading.Event().wait(1e-5)
            assert (np.stack(arrays) == number).all()

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(4), timeout=DEADLINE))) == 4


@pytest.mark.parametrize("warm", [False, True])
@runs_in("peer", silent=True)
def test_ctrl_c_at_any_step_loses_no_memory_and_lends_nothing_twice(dev, warm):
    for step in itertools.count():
        if warm:
            take(64)
        place, error = at_step(step, ctrl_c, lambda: take(64), "xipc.memory.private")
        if place is None:
            break
        assert isinstance(error, KeyboardInterrupt), place
        del error
        starts = {start_of(holding) for holding in [take(64) for _ in range(3)]}
        assert len(starts) == 3, place
        private.give_back_unused()
        assert not private._pools()._chunks, place
    assert step > 5


def fill_a_new_piece():
    array_of(take(64), "numpy", 64, "uint8")[...] = 9


@runs_in("peer", silent=True)
def test_a_forked_child_has_pools_of_its_own(dev):
    take(64)
    finish = in_a_child(fill_a_new_piece)
    (array := array_of(take(64), "numpy", 64, "uint8"))[...] = 1
    finish()
    assert set(array) == {1}
