"""A queue's pages, byte by byte: steps that a peer left half done, and damage."""

import asyncio
import random
import struct
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import xipc
from xipc._native import ext
from xipc.contract.probes import contents, filled
from xipc.contract.queues import create_and_join
from xipc.memory.window import storage_of
from xipc.runtime.lifetime import StreamRef

pytestmark = pytest.mark.asan

LOGS, WORDS, HEADER = 184320, 446464, 65536
PUT, SIGNPOSTS, RECORDS = 10, 96, 224
MAX_ITEMS = 6
WITH_RECORDS = 2 * MAX_ITEMS + ext.MOST_KEPT
ANSWERS, RECENT = 53248 + 512, (7 + 2 * WITH_RECORDS) * HEADER + 8192
"""The owner's."""
USED = [*range(8), *range(WITH_RECORDS, WITH_RECORDS + 8)]
"""The records that the first few items and their replies get, counted from 0."""


def pages_of(q):
    return q._checked().control


def half_done_put(dev, q, carried_out):
    """Undoes a put's last step, but for `carried_out` of its changes, as if its maker had died."""
    q.put(filled(dev, b"whole"), "m")
    words, head = pages_of(q).words, pages_of(q).words[0]
    log = words[LOGS // 8 + 128 * (head >> 8 & 0xFF) :][:128].tolist()
    changes = list(zip(log[::2], log[1::2], strict=True))
    count = next(n for n, (change, _) in enumerate(changes) if change >> 32 == PUT + 2) + 1
    for change, before in changes[carried_out:count]:
        words[WORDS // 8 + (change >> 32)] = before
    words[0] = head | count
    return changes[:count]


@pytest.mark.parametrize("carried_out", range(7))
def test_a_step_that_its_maker_left_half_done_is_finished_by_the_next(dev, peer, carried_out):
    q, theirs = create_and_join(dev, peer.dev, 1024)
    assert len(half_done_put(dev, q, carried_out)) == 6
    item = theirs.get(timeout=0)
    assert (item.meta, peer.run(contents, peer.dev, item.data)) == ("m", b"whole")
    assert (q.stats().count, q.stats().nbytes, q.stats().held, q.poll()) == (1, 5, 1, None)


def test_a_step_that_is_carried_out_again_much_later_changes_nothing(dev):
    q = dev.queue("q", create=True, nbytes=1024)
    changes, words = half_done_put(dev, q, 0), pages_of(q).words
    q.get(timeout=0).release()  # which puts the depth and the list back to their old values
    words[LOGS // 8 + 128 * 9 :][: 2 * len(changes)] = memoryview(
        struct.pack(f"{2 * len(changes)}Q", *(word for pair in changes for word in pair))
    ).cast("Q")
    words[0] = words[0] & ~0xFFFF | 9 << 8 | len(changes)
    assert (q.poll(), q.stats().depth, q.stats().done) == (None, 0, 1)


def test_news_that_its_maker_noted_and_never_announced_is_announced_by_the_next(dev):
    q = dev.queue("q", create=True, nbytes=1024, max_items=MAX_ITEMS)
    requests, items = [q.request(None) for _ in range(2)], q.get_many(2)
    items[0].reply(None)
    pages_of(q).words[ANSWERS // 8 + 2] = 0
    items[1].reply(None)
    assert pages_of(q).answers_of(1).promised() == 2
    assert q._board.recent(0, 2) == tuple(request._entry.record for request in requests)


def test_a_waiting_record_that_has_shrunk_is_not_filled(dev):
    q = dev.queue("q", create=True, nbytes=1024)
    q.put(dev.alloc(768))
    entry = q._board.entry(1024, StreamRef(dev._context), None)
    assert entry.place(False) is not True
    pages_of(q).words[WORDS // 8 + RECORDS + 16 + 2] = 1
    with pytest.raises(xipc.InvalidHandleError, match="damaged"):
        entry.place(False)
    q.get(timeout=0).release()


def use_after_damage(dev, damage, seed):
    """Every call ends at once, with a result inside the arenas or with a typed error."""
    chance = random.Random(seed)
    q = dev.queue("q", create=True, nbytes=2048, max_items=MAX_ITEMS, copy=False)
    with suppress(xipc.XipcError), q:
        source, pages = filled(dev, bytes(500)), pages_of(q)
        q.put(source)
        arrays = [q.get(timeout=0).data]
        requests = [q.request(source, n) for n in range(3)]
        held = [q.get(timeout=0), q.get(timeout=0)]
        held[0].reply(source)
        for at, word in damage:
            pages.words[at // 8] = word

        def keep(got):
            held.append(got)
            if isinstance(data := got.data, xipc.Array) and data.nbytes:
                memory = storage_of(data).block.memory
                assert memory.ptr <= data.ptr <= memory.ptr + memory.nbytes - data.nbytes
                arrays.append(data)

        def reserve(reservation):
            with reservation as out:
                arrays.append(out.__dlpack__())

        calls = [
            lambda: q.put(source, timeout=0),
            lambda: requests.append(q.request(source[:1], timeout=0)),
            lambda: keep(q.get(timeout=0)),
            lambda: keep(chance.choice(requests).result(timeout=0)),
            lambda: chance.choice(held).release(),
            lambda: held[1].reply(source, timeout=0),
            lambda: q._owner.take_back(chance.randint(2, 3), 0),
            lambda: chance.choice(held).__exit__(KeyError, KeyError(), None),
            lambda: reserve(q.reserve(chance.choice([256, 2048]), "uint8", timeout=0)),
            lambda: reserve(held[1].reserve_reply(1024, "uint8", timeout=0)),
            lambda: arrays and arrays.pop(chance.randrange(len(arrays))),
            lambda: asyncio.run(chance.choice(requests).result_async(timeout=1e-3)),
            q.stats,
        ]
        for _ in range(30):
            with suppress(xipc.XipcError):
                try:
                    chance.choice(calls)()
                except ValueError as error:
                    assert "a reply already" in str(error)


HOT = [
    st.integers(0, SIGNPOSTS).map(lambda index: WORDS + 8 * index),
    st.sampled_from([WORDS + 8 * (RECORDS + 16 * n + word) for n in USED for word in range(16)]),
    st.sampled_from([0, 528, 1040, LOGS + 1024, LOGS + 1032]),
    st.sampled_from([(7 + n) * HEADER + 8 * word for n in USED for word in range(5)]),
    st.integers(0, 8).map(lambda news: RECENT + 8 * news),
    st.just(ANSWERS + 16),
]
VALUES = (
    st.sampled_from([0, *(n + 1 for n in USED)])
    | st.integers(0, (1 << 64) - 1)
    | st.integers(1 << 16, (3 << 16) + 300)
)
VALUES |= st.sampled_from([(1 << 32) - 1, 1 << 31, (1 << 64) - 1, 255])


@pytest.fixture(scope="module")
def victim(spawn_for_module):
    peer = spawn_for_module()
    peer.patience = 20
    return peer


@given(st.lists(st.tuples(st.one_of(HOT), VALUES), min_size=1, max_size=12), st.integers(0, 99))
def test_damaged_pages_give_typed_errors_and_reach_nothing_outside(victim, damage, seed):
    victim.run(use_after_damage, victim.dev, damage, seed)
