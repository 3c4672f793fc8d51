"""Exports and imports of GPU tensors that C makes by itself, and the export table's limits.

A test that takes `pair` runs with the imitation of PyTorch on the stand-in GPU, and with PyTorch
itself where there is a GPU. `export_in_c` and `import_in_c` fail if Python does the work.
"""

import ctypes
import json
import mmap
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import xipc
from by_hand import read_handle, write_handle
from gpu_tensors import address, is_gone, new_tensor, read, use_stream
from standins import imitation
from table_by_hand import COLUMNS, ENTRIES, NBYTES, seated
from xipc._native import ext
from xipc.contract.peer import DEADLINE, WAIT
from xipc.contract.probes import (
    MOMENT,
    eventually,
    filled,
    footprint,
    held_stream,
    is_allocated,
    pattern,
)
from xipc.contract.test_warm_imports import deaths_noticed_late, import_unasked
from xipc.contract.waits import assert_held
from xipc.sharing.importing import warm
from xipc.stress.census import heap

DATA = pattern(4096)


def copy_unseen(dev, dst, src, nbytes, stream):
    """As a kernel does, of which xipc knows nothing."""
    dev._context.driver.copy(address(dst), address(src), nbytes, stream.handle)


class InPythonError(Exception):
    pass


def export_in_c(dev, tree, once=False):
    with mock.patch("xipc.device.offer_of", side_effect=InPythonError):
        return dev.export(tree, once=once)


def only_in_c(dev, handle):
    with mock.patch("xipc.device.import_tree", side_effect=InPythonError):
        return dev.import_(handle, "torch")


def warm_up(dev, primer):
    """C forgets a mapping that has not been used for half a second."""
    for _ in range(5):
        dev.import_(primer, "torch")
        with suppress(InPythonError):
            only_in_c(dev, primer)
            return
    raise InPythonError


def import_in_c(dev, primer, handle):
    warm_up(dev, primer)
    return only_in_c(dev, handle)


class Pair:
    """An exporter with a tensor, and an importer that has its allocation mapped."""

    def __init__(self, spawn, env):
        self._start, self.peers = partial(spawn, "cuda", **env), []
        self.owner, self.user = self.spawn(), self.spawn()
        self.user.begin(new_tensor, b"both start at once")
        self.tensor = self.owner.run(new_tensor, DATA)
        self.user.result()
        self.primer = self.owner.dev.export(self.tensor)
        self.anchor = self.user.dev.import_(self.primer, "torch")

    def spawn(self):
        self.peers.append(self._start())
        return self.peers[-1]

    def export(self, tree, once=False):
        return self.owner.run(export_in_c, self.owner.dev, tree, once)

    def take(self, handle):
        return self.user.run(import_in_c, self.user.dev, self.primer, handle)

    def read(self, tensor):
        return self.user.run(read, tensor)

    def assert_held(self, handle):
        self.user.collect()
        assert_held(self.owner.dev, handle)

    def assert_released(self, handle):
        self.user.collect()
        self.owner.dev.wait_released(handle, WAIT)


def connected(spawn, env):
    yield (pair := Pair(spawn, env))
    assert [peer.output() for peer in pair.peers] == [""] * len(pair.peers)


PYTORCH = pytest.param("pytorch", marks=[pytest.mark.gpu, pytest.mark.long_only])


@pytest.fixture(scope="module", params=["imitation", PYTORCH])
def pair(request, spawn_for_module):
    """Shared, since PyTorch is slow to start."""
    env = imitation() if request.param == "imitation" else {"PYTHONWARNINGS": "ignore"}
    yield from connected(spawn_for_module, env)


@pytest.fixture
def fresh(spawn):
    yield from connected(spawn, imitation())


@pytest.mark.asan
def test_a_tree_of_tensors_crosses_in_c_while_its_exporter_is_stopped(pair):
    part = pair.tensor[8:24]
    handle = pair.export({"a": part, "rest": (pair.tensor[4000:], part, 1 << 70, "text")})
    with pair.owner.stopped():
        found = pair.take(handle)
    tail, again, *plain = found["rest"]
    assert pair.read(found["a"]) == pair.read(again) == DATA[8:24]
    assert pair.read(tail) == DATA[4000:]
    assert plain == [1 << 70, "text"]
    assert pair.user.run(address, again) == pair.user.run(address, pair.anchor) + 8
    del found, again
    pair.assert_held(handle)
    del tail
    pair.assert_released(handle)


@pytest.mark.asan
def test_once_and_revoke_hold_in_c(pair):
    once, revoked = pair.export(pair.tensor[:8], once=True), pair.export(pair.tensor[8:16])
    held = [pair.take(once), pair.take(revoked)]
    pair.owner.dev.revoke(revoked)
    for handle in (once, revoked):
        with pytest.raises(xipc.StaleHandleError):
            pair.user.dev.import_(handle, "torch")
        pair.assert_held(handle)
    assert [pair.read(tensor) for tensor in held] == [DATA[:8], DATA[8:16]]
    del held
    pair.assert_released(once)
    pair.assert_released(revoked)


def test_what_c_cannot_import_is_left_whole_for_python(pair):
    """C has claimed the export by the time that it finds the second allocation unmapped."""
    other = pair.owner.run(filled, pair.owner.dev, b"unmapped")
    handle = pair.owner.dev.export([pair.tensor[:8], other.view((8,), "uint8")], once=True)
    with pytest.raises(InPythonError):
        pair.take(handle)
    found = pair.user.dev.import_(handle, "torch")
    assert [pair.read(tensor) for tensor in found] == [DATA[:8], b"unmapped"]


@pytest.mark.parametrize("named_by", ["current stream", "record_stream", "copy"])
@pytest.mark.asan
@pytest.mark.tsan
def test_a_lease_that_c_took_outlasts_the_work_on_its_streams(pair, named_by):
    user, handle = pair.user, pair.export(pair.tensor[:64], once=True)
    landed = user.run(filled, user.dev, bytes(64))
    stream, gate = user.run(held_stream, user.dev)
    try:
        user.run(use_stream, stream if named_by == "current stream" else None)
        tensor = pair.take(handle)
        user.run(use_stream, None)
        if named_by == "record_stream":
            user.dev.record_stream(tensor, stream)
        if named_by == "copy":
            user.dev.copy(landed, tensor, stream)
        else:
            user.run(copy_unseen, user.dev, landed, tensor, 64, stream)
        del tensor
        pair.assert_held(handle)
    finally:
        gate.set(1)
    pair.assert_released(handle)
    assert landed.read() == DATA[:64]


@pytest.mark.asan
def test_an_export_in_c_is_not_imported_before_its_stream_has_finished(pair):
    owner, user, held = pair.owner, pair.user, []
    slot = owner.run(new_tensor, bytes(8))
    anchor = user.dev.import_(primer := owner.dev.export(slot), "torch")
    stream, gate = owner.dev.stream(), owner.dev.signal()
    for turn in (1, 2):  # the first maps the page of the fence
        try:
            gate.wait_on(stream, turn)
            owner.run(copy_unseen, owner.dev, slot, pair.tensor[8 * turn :], 8, stream)
            owner.run(use_stream, stream)
            handle = pair.export(slot)
            user.run(warm_up, user.dev, primer)
            with pytest.raises(xipc.WaitTimeoutError, match="unfinished work"):
                user.dev.import_(handle, "torch", timeout=MOMENT / 10)
        finally:
            gate.set(turn)
            owner.run(use_stream, None)
        held.append(user.dev.import_(handle, "torch"))
        assert pair.read(held[-1]) == DATA[8 * turn :][:8]
    assert pair.read(user.run(import_in_c, user.dev, handle, handle)) == pair.read(anchor)


@pytest.mark.asan
def test_a_tensor_that_c_imported_can_be_passed_on(pair):
    handle = pair.export(pair.tensor[16:48], once=True)
    onward = pair.user.dev.export(pair.take(handle)[8:], once=True)
    back = pair.owner.dev.import_(onward, "torch")
    assert pair.owner.run(address, back) == pair.owner.run(address, pair.tensor) + 24
    pair.assert_held(handle)
    del back
    pair.assert_released(handle)


def test_a_killed_importers_leases_from_c_end(pair):
    victim, handle = pair.spawn(), pair.export(pair.tensor[:8], once=True)
    victim.run(new_tensor, b"PyTorch has started")
    tensor = victim.run(import_in_c, victim.dev, pair.primer, handle)
    assert victim.run(read, tensor) == DATA[:8]
    pair.assert_held(handle)
    victim.kill()
    pair.assert_released(handle)


def altered(handle):
    """Each character changed in turn, then cut and lengthened."""
    for at in range(len("xipc:"), len(handle)):
        yield handle[:at] + ("A" if handle[at] != "A" else "B") + handle[at + 1 :]
    yield from (handle[:length] for length in range(len("xipc:"), len(handle)))
    yield from (handle + more for more in ("A", "\0", "é", "\ud800", "A" * 1000))


def refusals(dev, primer, texts):
    found = set()
    for text in texts:
        warm_up(dev, primer)
        with pytest.raises(xipc.XipcError) as caught:
            dev.import_(text, "torch")
        found.add(caught.type.__name__)
    return sorted(found)


@pytest.mark.asan
def test_an_altered_handle_is_refused_and_uses_nothing_up(pair):
    user, handle = pair.user, pair.export(pair.tensor[:8], once=True)
    assert user.run(refusals, user.dev, pair.primer, [*altered(handle)]) == ["InvalidHandleError"]
    path, secret = read_handle(handle)
    exporter, folder = bytes.fromhex(Path(path).stem), bytes(Path(path).parent)
    assert write_handle(exporter, secret, folder) == handle
    guesses = [secret[:at] + bytes([secret[at] ^ 0x80]) + secret[at + 1 :] for at in range(16)]
    texts = [write_handle(exporter, guess, folder) for guess in guesses]
    assert user.run(refusals, user.dev, pair.primer, texts) == ["StaleHandleError"]
    assert pair.read(pair.take(handle.encode())) == DATA[:8]


def import_after_killing(dev, primer, handle, pid):
    warm_up(dev, primer)
    with deaths_noticed_late():
        os.kill(pid, signal.SIGKILL)
        [importer] = dev._importers.values()
        eventually(importer.connection.transport.hung_up, "the exporter has died")
        dev.import_(handle, "torch")


def test_a_killed_exporters_handles_are_stale_in_c(fresh):
    handle, pid = fresh.export(fresh.tensor), fresh.owner.process.pid
    with pytest.raises(xipc.StaleHandleError):
        fresh.user.run(import_after_killing, fresh.user.dev, fresh.primer, handle, pid)


def export_and_drop(dev, tensor):
    """Of the imitation: a tensor with a storage of its own, in an allocation that is mapped."""
    import torch

    storage = torch.Storage(tensor.ptr, lambda: None)
    return export_in_c(dev, torch.Tensor(storage, tensor.ptr, [8]), True), weakref.ref(storage)


def test_an_export_in_c_keeps_its_storage_until_the_lease_ends(fresh):
    """Nobody asks about the export, so C settles it by itself."""
    handle, storage = fresh.owner.run(export_and_drop, fresh.owner.dev, fresh.tensor)
    tensor = fresh.take(handle)
    time.sleep(MOMENT)
    assert not fresh.owner.run(is_gone, storage)
    del tensor
    fresh.user.collect()
    eventually(lambda: fresh.owner.run(is_gone, storage), "the storage is let go")


def export_new_tensors(dev, tensor, count):
    """As `export_and_drop`, but they are not for one import, and nobody revokes them."""
    import torch

    storages = [torch.Storage(tensor.ptr, lambda: None) for _ in range(count)]
    handles = [export_in_c(dev, torch.Tensor(each, tensor.ptr, [8])) for each in storages]
    return handles, [weakref.ref(each) for each in storages], storages[0]


@pytest.mark.asan
def test_an_export_in_c_revokes_itself_once_all_of_it_has_gone(fresh):
    owner = fresh.owner
    handles, storages, _first = owner.run(export_new_tensors, owner.dev, fresh.tensor, 3)
    for handle in handles[:2]:
        fresh.take(handle)
        fresh.assert_released(handle)
    owner.dev.empty_cache()
    assert [owner.run(is_gone, storage) for storage in storages] == [False, True, False]
    assert fresh.read(fresh.take(handles[0])) == DATA[:8]


def never_cool():
    warm.IDLE = 3600


@pytest.mark.parametrize("kind", ["virtual", "device"])
def test_a_free_evicts_the_mapping_that_c_uses(spawn, kind):
    owner, user = spawn("cuda", **imitation()), spawn("cuda", **imitation())
    user.run(never_cool)
    array = owner.dev.empty(64, "uint8", kind)
    handle, ptr = owner.dev.export(array), array.ptr
    mapped = user.run(import_in_c, user.dev, handle, handle).ptr
    user.collect()
    assert user.run(is_allocated, user.dev, mapped)
    owner.dev.revoke(handle)
    del array
    eventually(lambda: not owner.run(is_allocated, owner.dev, ptr), "the exporter has freed it")
    eventually(lambda: not user.run(is_allocated, user.dev, mapped), "the importer unmaps it")


def test_a_mapping_cools_only_once_its_tensors_have_gone(fresh):
    user, tensor = fresh.user, fresh.take(fresh.export(fresh.tensor))
    ptr = tensor.ptr
    del fresh.anchor
    eventually(lambda: not user.run(getattr, user.dev, "_importers"), "C has forgotten it")
    assert fresh.read(tensor) == DATA
    del tensor
    eventually(lambda: not user.run(is_allocated, user.dev, ptr), "it is unmapped")


def fork_and_drop(dev, primer, handle, unused):
    held = [import_in_c(dev, primer, handle)]
    if not (pid := os.fork()):
        held.clear()
        try:
            dev.import_(unused, "torch")
        except xipc.ClosedError:
            time.sleep(MOMENT)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    return held[0]


def test_a_forked_child_neither_ends_nor_takes_a_lease(fresh):
    handle, unused = fresh.export(fresh.tensor), fresh.export(fresh.tensor[:8], once=True)
    tensor = fresh.user.run(fork_and_drop, fresh.user.dev, fresh.primer, handle, unused)
    fresh.assert_held(handle)
    assert (fresh.read(tensor), fresh.read(fresh.take(unused))) == (DATA, DATA[:8])
    del tensor
    fresh.assert_released(handle)


@pytest.mark.parametrize("still_held", [True, False])
def test_closing_a_device_revokes_what_c_exported(fresh, still_held):
    """With nothing held the table goes too, and the next Device has a new one."""
    owner, user = fresh.owner, fresh.user
    handle, unused = fresh.export(fresh.tensor[:8]), fresh.export(fresh.tensor)
    tensor = fresh.take(handle)
    if not still_held:
        del tensor, fresh.anchor
        fresh.assert_released(handle)
        fresh.assert_released(fresh.primer)
    owner.dev.close()
    with pytest.raises(xipc.ClosedError):
        owner.dev.export(fresh.tensor)
    with pytest.raises(xipc.StaleHandleError):
        user.dev.import_(unused, "torch")
    assert not still_held or fresh.read(tensor) == DATA[:8]
    again = owner.run(xipc.open, "cuda")
    primer, handle = again.export(fresh.tensor), owner.run(export_in_c, again, fresh.tensor[8:16])
    tensor = user.run(import_in_c, user.dev, primer, handle)
    assert_held(again, handle)
    user.dev.close()
    with pytest.raises(xipc.ClosedError):
        user.dev.import_(handle, "torch")
    assert fresh.read(tensor) == DATA[8:16]
    del tensor
    user.collect()
    again.wait_released(handle, WAIT)


def test_ls_counts_the_exports_and_leases_of_c(fresh, python):
    handles = [fresh.export(fresh.tensor[n:]) for n in range(3)]
    held = [fresh.take(handles[n]) for n in (1, 2, 2)]
    fresh.owner.dev.revoke(fresh.primer)
    del fresh.anchor
    fresh.assert_released(fresh.primer)
    [process] = json.loads(python("-m", "xipc", "ls", "--json").stdout)["processes"]
    holders = [[(h["pid"], h["leases"]) for h in row["holders"]] for row in process["exports"]]
    pid = fresh.user.process.pid
    assert sorted(holders) == [[], [(pid, 1)], [(pid, len(held) - 1)]]
    assert len(process["memory"]) == 1


def export_many(dev, tensor, count):
    return [dev.export([n, tensor[n % 4000 :][:8]], once=True) for n in range(count)]


def import_all(dev, handles):
    for n, handle in enumerate(handles):
        number, tensor = dev.import_(handle, "torch")
        assert number == n
        assert n % 100 or read(tensor) == DATA[n % 4000 :][:8]


def test_exports_beyond_the_tables_room_go_by_the_socket(fresh):
    handles = fresh.owner.run(export_many, fresh.owner.dev, fresh.tensor, ENTRIES + 50)
    with pytest.raises(InPythonError):
        fresh.export(fresh.tensor)
    with pytest.raises(InPythonError):
        fresh.take(handles[-1])
    fresh.user.run(import_all, fresh.user.dev, handles)
    for handle in (handles[0], handles[ENTRIES - 2], handles[-1]):
        fresh.assert_released(handle)
    assert fresh.read(fresh.take(fresh.export(fresh.tensor))) == DATA


def import_often(dev, handle, count):
    return [dev.import_(handle, "torch") for _ in range(count)]


@pytest.mark.parametrize("last", [0, 254, 255, 299])
def test_every_one_of_more_imports_than_a_byte_counts_is_a_lease(pair, last):
    handle = pair.export(pair.tensor[:8])
    tensors = pair.user.run(import_often, pair.user.dev, handle, 256)
    with pytest.raises(InPythonError):
        pair.take(handle)
    tensors += pair.user.run(import_often, pair.user.dev, handle, 44)
    tensor = tensors[last]
    del tensors
    pair.assert_held(handle)
    assert pair.read(tensor) == DATA[:8]
    del tensor
    pair.assert_released(handle)


def test_an_importer_without_a_column_goes_by_the_socket_until_one_is_free(dev, peer):
    handle = peer.dev.export(peer.run(filled, peer.dev, DATA))
    with ExitStack() as stack:
        columns = [stack.enter_context(seated(handle))[2] for _ in range(COLUMNS + 1)]
        assert columns == [*range(COLUMNS), None]
        anchor = dev.import_(handle)
        assert anchor.read() == dev.import_(handle).read() == DATA
        with peer.stopped(), pytest.raises(xipc.WaitTimeoutError):
            dev.import_(handle, timeout=0)
    eventually(lambda: dev.import_(handle)._storage.lease.claimed, "it has a column")
    assert import_unasked(dev, peer, handle).read() == DATA
    anchor.close()
    peer.dev.wait_released(handle, WAIT)


def churn(dev, primer, handles):
    """Threads that import, look up and drop, while the retirer ends their leases."""
    warm_up(dev, primer)
    start = threading.Barrier(3)

    def run(number):
        stream, won = dev.stream(), []
        start.wait(WAIT)
        for handle in handles:
            with suppress(xipc.StaleHandleError):
                n, tensor = dev.import_(handle, "torch")
                won.append(n)
                if n % 3 == number:
                    dev.record_stream(tensor, stream)
        return won

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(3) as pool:
        return sorted(n for won in pool.map(run, range(3)) for n in won)


@pytest.mark.tsan
def test_threads_that_race_for_once_exports_win_each_once(fresh):
    handles = fresh.owner.run(export_many, fresh.owner.dev, fresh.tensor, 300)
    assert fresh.user.run(churn, fresh.user.dev, fresh.primer, handles) == list(range(300))
    for handle in handles:
        fresh.owner.dev.wait_released(handle, WAIT)


def take_and_drop(dev, primer, handles):
    warm_up(dev, primer)
    stream = dev.stream()
    for n, handle in enumerate(handles):
        tensor = dev.import_(handle, "torch")[1]
        if n % 10 == 0:
            dev.record_stream(tensor, stream)


def weigh():
    time.sleep(MOMENT)
    return *heap(), *footprint()


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer holds on to what is freed")
def test_memory_stays_flat_over_many_cycles(fresh):
    owner, user = fresh.owner, fresh.user

    def cycles(count):
        # Imports that have ended leave a block's index at its next look-up, which the 1 makes.
        for size in [1000] * count + [1]:
            handles = owner.run(export_many, owner.dev, fresh.tensor, size)
            user.run(take_and_drop, user.dev, fresh.primer, handles)
            for handle in handles[::10]:
                owner.dev.wait_released(handle, WAIT)
            fresh.assert_released(handles[-1])
        return owner.run(weigh), user.run(weigh)

    for before, after in zip(cycles(5), cycles(15), strict=True):
        blocks, resident, *files = (b - a for a, b in zip(before, after, strict=True))
        assert blocks < 1500  # a tenth of an object for each cycle
        assert resident < 4 << 20
        assert max(files) <= 0


RACES = 300_000


def bare_table(path, *seat):
    """The table, and a word after it that tells which export was last found to have no lease."""
    with open(path, "r+b") as file:
        pages = mmap.mmap(file.fileno(), 0)
    table = ext.Table(pages, ctypes.addressof(ctypes.c_char.from_buffer(pages)), *seat)
    return table, memoryview(pages)[NBYTES:].cast("Q")


def enter_and_revoke(table, released):
    deadline = time.monotonic() + DEADLINE / 2
    try:
        for number in range(1, RACES + 1):
            secret = table.enter(number, b"%d" % number, False, 1, 0)
            table.close(secret)
            while table.look(secret)[1]:
                assert time.monotonic() < deadline
                os.sched_yield()
            released[0] = number
            table.set_record(secret, None)
    finally:
        released[0] = RACES


def claim_meanwhile(table, released):
    wins = 0
    while released[0] < RACES:
        if claim := table.claim_name(1):
            assert released[0] < int(claim.grant), "the claim and the revoke have both won"
            claim.end()
            wins += 1
    return wins


def test_a_revoke_and_a_claim_never_both_win_at_the_tables_own_speed(spawn, tmp_path):
    """Their steps are nanoseconds apart, so a race through `Device` seldom falls between them."""
    owner, user, path = spawn(), spawn(), tmp_path / "table"
    path.touch()
    os.truncate(path, NBYTES + 8)
    ours = owner.run(bare_table, path)
    theirs = user.run(bare_table, path, 0, ours[0].open_column(0), -1)
    user.begin(claim_meanwhile, *theirs)
    owner.run(enter_and_revoke, *ours)
    assert user.result() > 0
