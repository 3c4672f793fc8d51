"""Channels with frameworks' arrays, on the host and, where there is one, on the GPU."""

import asyncio
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import standins
import xipc
from gpu_tensors import upload
from tensors import describe, layouts_of
from xipc._native import ext
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import contents, filled, held_stream, pattern, torch_device
from xipc.contract.waits import still_waiting
from xipc.memory.views import Reader

PLACES = ["host", pytest.param("cuda", marks=pytest.mark.gpu)]


def awkward(dev, seed):
    import torch

    torch.manual_seed(seed)
    place = torch_device(dev)
    tree = layouts_of(torch, lambda source: source.to(place, copy=True))
    large = torch.rand(70, 50, 30).to(place)
    tree = {name: tensor.detach().clone() for name, tensor in tree.items()}
    return {
        **tree,
        "large": large.clone(),
        "permuted": large.permute(2, 0, 1)[::2],
        "cpu": torch.rand(5, 3).T,
    }


def values_of(tree):
    return {name: (about[0][:2], about[2]) for name, about in describe(tree).items()}


def send_awkward(dev, tx, whole):
    tree = awkward(dev, 1)
    (tx.send if whole else tx.send_all)(tree, timeout=DEADLINE / 2)
    return values_of(tree)


def receive_awkward(dev, rx, how):
    if how == "recv":
        with rx.recv("torch") as message:
            return values_of(message.data)
    if how == "recv_all":
        return {name: values_of({0: view})[0] for name, view in rx.recv_all("torch")}
    rx.recv_into(tree := awkward(dev, 2))
    return values_of(tree)


@pytest.mark.parametrize("backend", PLACES)
def test_tensors_of_every_layout_and_dtype_arrive(spawn, backend):
    sender, receiver = spawn(backend), spawn(backend)
    for how, slot_bytes in (("recv", 1 << 20), ("recv_into", 150_000), ("recv_all", 150_000)):
        tx, rx = sender.dev.sender(how, slot_bytes), receiver.dev.receiver(how)
        receiver.begin(receive_awkward, receiver.dev, rx, how)
        assert sender.run(send_awkward, sender.dev, tx, how == "recv") == receiver.result()


def produce(dev, tx, count):
    import torch

    with tx, torch.cuda.stream(torch.cuda.Stream()):
        for number in range(count):
            with tx.reserve(1 << 20, torch.int32, framework="torch") as out:
                torch.cuda._sleep(200_000 * (number % 3))
                out.fill_(number)


def consume(rx, framework):
    if framework == "torch":
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            sums = []
            for message in rx.messages(framework):
                torch.cuda._sleep(300_000 * (message.seq % 2))
                sums.append((message.seq, message.data.sum()))
            return [(seq, total.item()) for seq, total in sums]
    return [(message.seq, int(message.data.sum())) for message in rx.messages(framework)]


@pytest.mark.gpu
@pytest.mark.parametrize("policy", ["block", "latest"])
def test_kernels_on_both_sides_see_whole_frames(spawn, policy):
    sender = spawn("cuda")
    tx = sender.dev.sender("frames", 4 << 20, policy=policy)
    receivers = {
        name: spawn("cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        for name in ("torch", "cupy", "jax")
    }
    for framework, side in receivers.items():
        side.begin(consume, side.dev.receiver("frames"), framework)
    sender.run(produce, sender.dev, tx, 300)
    for side in receivers.values():
        seen = side.result()
        assert all(total == (seq - 1) << 20 for seq, total in seen)
        assert seen[-1][0] == 300
        assert policy == "latest" or len(seen) == 300


def count_driver_copies(dev, tx):
    driver, calls = dev._context.driver, []
    for name in ("copy", "batch_move"):
        original = getattr(driver, name)
        setattr(
            driver, name, lambda *args, name=name, call=original: calls.append(name) or call(*args)
        )
    buffer = dev.alloc(300 * 1024)
    tx.send_all({str(i): buffer[1024 * i :][:1024] for i in range(300)})
    return calls


def test_cuda_packs_a_slot_with_one_launch(spawn):
    peer = spawn("cuda")
    tx = peer.dev.sender("weights", 100 * 1024, require_receiver=False)
    assert peer.run(count_driver_copies, peer.dev, tx) == ["batch_move"] * 3


def test_an_idle_receiver_sleeps(dev):
    with dev.sender("frames", 8), dev.receiver("frames") as rx, ThreadPoolExecutor(1) as pool:

        def wakeups():
            before = voluntary_switches()
            with pytest.raises(xipc.WaitTimeoutError):
                rx.recv(timeout=1)
            return voluntary_switches() - before

        assert 0 < pool.submit(wakeups).result() < 300


def voluntary_switches():
    import resource

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def test_a_plain_loop_releases_as_it_goes_and_when_it_is_left(dev):
    tx, rx = dev.sender("frames", 8, slots=1), dev.receiver("frames")
    tx.send(np.arange(2, dtype="int8"))
    for message in rx:
        assert np.asarray(message.data).tolist() == [0, 1]
        break
    assert tx.send(filled(dev, b"next"), timeout=0) == 2


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("dev.sender('a', 0)", ValueError, "slot_bytes"),
        ("dev.sender('a', 8, slots=1025)", ValueError, "1024"),
        ("dev.sender('a', 8, policy='oldest')", ValueError, "oldest"),
        ("dev.sender('a', 8, max_held=0)", ValueError, "max_held"),
        ("dev.sender('a', kind='signal')", ValueError, "'signal' memory cannot hold messages"),
        ("dev.sender('a', kind='disk')", ValueError, "no kind 'disk'"),
        ("dev.sender('a').reserve(1 << 39, 'uint8')", ValueError, "the most is 274877906944"),
        ("dev.receiver('a', policy='newest')", ValueError, "policy must be"),
        ("dev.receiver('a', policy='block', backlog=2)", ValueError, "backlog is for"),
        ("dev.receiver('a', backlog=257)", ValueError, "backlog must be from 1 to 256"),
        ("dev.receiver('a', reconnect=1)", TypeError, "reconnect must be True or False"),
        ("dev.queue('a', True, reconnect=True)", ValueError, "reconnect is for a queue's members"),
        ("dev.queue('a', kind='pinned')", ValueError, "kind and retries are its owner's"),
        ("dev.receiver('absent', timeout=0.01)", xipc.WaitTimeoutError, "absent"),
        ("tx.wait_for_receivers(1, timeout=0.01)", xipc.WaitTimeoutError, "1 receiver"),
        ("tx.send({'k': dev.signal()})", TypeError, r"\['k'\].*Signal"),
        ("tx.send(None, meta=dev.alloc(1))", TypeError, "plain values"),
        (
            f"tx.send(None, meta=bytes({ext.HEADER_ROOM}))",
            ValueError,
            f"limit is {ext.HEADER_ROOM}",
        ),
        ("tx.send_all({1: dev.alloc(1)})", TypeError, "name is a str"),
        ("tx.send_all([('a', dev.alloc(1))] * 2)", ValueError, "same name"),
        ("tx.send_all({'a': dev.empty(2, 'complex128')})", ValueError, "smaller than one element"),
        (
            "(held := tx.reserve(1, 'int8')).__enter__(), tx.send(None)",
            ValueError,
            "middle of another",
        ),
    ],
)
def test_a_wrong_call_names_its_cause(dev, call, error, cause):
    with pytest.raises(error, match=cause):
        eval(call, {"dev": dev, "tx": dev.sender("frames", 8)})


def test_a_cpu_array_may_be_refilled_as_soon_as_it_is_sent(dev):
    tx, rx, (stream, gate) = dev.sender("frames", 8), dev.receiver("frames"), held_stream(dev)
    array = np.ones(4, "int8")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (time.sleep(0.1), gate.set(1)))
        tx.send(array, stream=stream)
        array[:] = 2
    assert rx.recv("numpy").data.tolist() == [1] * 4


def test_latest_ends_although_the_sender_left_before_a_release_landed(dev, peer):
    tx, rx = peer.dev.sender("frames", 8, policy="latest"), dev.receiver("frames")
    stream, _gate = held_stream(dev)
    tx.send(None)
    rx.recv(stream=stream).release()
    tx.send(None)
    tx.close()
    peer.exit()
    assert [message.seq for message in rx.messages(timeout=30, stream=stream)] == [2]


def three_arrays(dev):
    tx, rx = dev.sender("weights", 8, slots=8), dev.receiver("weights")
    tx.send_all({name: dev.alloc(8) for name in "abc"})
    return tx, rx


@pytest.mark.parametrize("interruption", ["rx.close()", "rx.recv(timeout=0)"])
def test_an_interrupted_transfer_never_ends_as_if_it_were_whole(dev, interruption):
    tx, rx = three_arrays(dev)
    tx.send(None)
    with pytest.raises(xipc.ClosedError):
        for name, _ in rx.recv_all():
            assert name == "a"
            eval(interruption)


def test_async_receives_skip_an_abandoned_transfer_and_release_on_break(dev):
    _tx, rx = three_arrays(dev)
    next(iter(rx.recv_all()))
    frames, newest = dev.sender("frames", 8, policy="latest"), dev.receiver("frames")

    async def main():
        with pytest.raises(TimeoutError) as caught:
            await asyncio.wait_for(rx.recv_async(timeout=30), 0.1)
        assert not isinstance(caught.value, xipc.XipcError)
        for _ in range(2):
            seq = frames.send(None)
            async for message in newest:
                assert message.seq == seq
                break

    asyncio.run(main())


def test_a_send_that_a_close_overtook_says_so(dev):
    tx = dev.sender("weights", 8, slots=8)

    def arrays():
        yield "a", dev.alloc(8)
        tx.close()

    with pytest.raises(xipc.ClosedError):
        tx.send_all(arrays())


def test_a_dropped_receiver_holds_up_nobody_although_a_view_lives_on(dev):
    tx, rx = dev.sender("frames", 8, 1, require_receiver=False), dev.receiver("frames")
    tx.send(dev.alloc(8))
    with rx.recv("numpy") as message:
        view = message.data
    del rx, message
    assert [tx.send(None, timeout=30) for _ in "12"] == [2, 3]
    assert view.shape == (8,)


def test_a_receiver_gets_in_between_back_to_back_transfers(dev, peer):
    tx = dev.sender("weights", 8, slots=1024, require_receiver=False)

    def slowly():
        time.sleep(0.05)
        yield from ()

    peer.begin(peer.dev.receiver, "weights", timeout=20)
    for _ in range(300):
        if not tx.receivers:
            tx.send_all(slowly())
    assert tx.receivers == [peer.result().id]


class Model:
    """Each method changes it in a way that a remembered plan must notice, or need not."""

    def __init__(self, dev):
        import torch

        self.torch, self.place = torch, torch_device(dev)
        self.tensors = {name: self.fresh() for name in "abcdefg"}

    def fresh(self, rows=40):
        return self.torch.rand(rows, 40).to(self.place)

    def refill(self):
        for tensor in self.tensors.values():
            tensor.copy_(self.torch.rand(tensor.shape))

    def detach(self):
        self.tensors = {name: tensor.detach() for name, tensor in self.tensors.items()}

    def transpose(self):
        self.tensors["f"].t_()

    def move(self):
        self.tensors["e"].data = self.fresh()

    def swap_names(self):
        self.tensors = dict(zip("abcdegf", self.tensors.values(), strict=True))

    def resize(self):
        self.tensors["g"] = self.fresh(rows=50)

    def send(self, tx):
        self.refill()
        tx.send_all(self.tensors, timeout=DEADLINE / 2)
        return values_of(self.tensors)

    def receive(self, rx):
        rx.recv_into(self.tensors, timeout=DEADLINE / 2)
        return values_of(self.tensors)


@pytest.mark.parametrize("backend", PLACES)
def test_a_repeated_transfer_follows_every_change_to_its_tensors(spawn, backend):
    sender, receiver = spawn(backend), spawn(backend)
    tx, rx = sender.dev.sender("weights", 15_000), receiver.dev.receiver("weights")
    ours, theirs = sender.run(Model, sender.dev), receiver.run(Model, receiver.dev)

    def transfer():
        receiver.begin(Model.receive, theirs, rx)
        return ours.send(tx) == receiver.result()

    for change in ("refill", "detach", "transpose", "move", "swap_names"):
        for model in (ours, theirs):
            getattr(model, change)()
            assert transfer() and transfer(), change
    ours.resize()
    for _ in range(2):
        with pytest.raises(ValueError, match=r"'g' is float32\[50, 40\]"):
            transfer()
    theirs.resize()
    assert transfer()


@pytest.mark.asan
def test_a_repeated_transfer_reads_no_tensor_again_and_keeps_none(dev, monkeypatch):
    import torch

    tx, rx = dev.sender("weights", 1024, slots=8), dev.receiver("weights")
    source, target = {"w": torch.ones(4)}, {"w": torch.zeros(4)}
    for value in (1, 2):
        tx.send_all({"w": source["w"].fill_(value)})
        rx.recv_into(target)
        assert target["w"].tolist() == [value] * 4
        monkeypatch.setattr(Reader, "read", None)
    storages = [weakref.ref(side.pop("w").untyped_storage()) for side in (source, target)]
    assert [storage() for storage in storages] == [None, None]


def test_a_transfer_holds_tensors_that_their_owner_lets_go_of(dev):
    import torch

    class MadeOnDemand(dict):
        def __iter__(self):
            return super().__iter__()

        def __getitem__(self, name):
            return super().__getitem__(name).double()

    tx, rx = dev.sender("weights", 1 << 20, slots=8), dev.receiver("weights")
    source = MadeOnDemand(a=torch.rand(1000), b=torch.rand(1000))
    target = {name: torch.zeros(1000, dtype=torch.float64) for name in source}
    for _ in range(2):
        tx.send_all(source)
        rx.recv_into(target)
        assert all(target[name].equal(source[name]) for name in source)
    with still_waiting(rx.recv_into, target, timeout=DEADLINE / 2) as waiting:
        storage = weakref.ref(target["a"].untyped_storage())
        target["a"].data = torch.zeros(1)
        assert storage() is not None
        tx.send_all(source)
        waiting.result(DEADLINE)


FORKED_LOADER = """
import gc, os, numpy as np, xipc

dev = xipc.open("host")
tx, rx = dev.sender("weights", 8, slots=3), dev.receiver("weights")
tx.send_all({"w": np.ones(1)})
name, view = next(rx.recv_all())
if not os.fork():
    del rx
    gc.collect()  # which ends its copy of the transfer
    os._exit(0)
os.wait()
tx.send(None), tx.send(None)
try:
    tx.send(np.zeros(1), timeout=0.2)
except xipc.WaitTimeoutError:
    print(np.asarray(view)[0])
"""


def test_a_forked_child_does_not_release_its_parents_slot(python):
    assert python("-c", FORKED_LOADER).stdout == "1.0\n"


def send_few(dev, tx, sizes):
    data = [pattern(size, size) for size in sizes]
    tensors = [upload(b"\0" + each)[1:] for each in data]
    Reader.read = None  # so that C sends them
    tx.send(tensors)
    return data


def test_a_few_tensors_of_any_size_and_alignment_arrive(spawn):
    sender, receiver = spawn("cuda", **standins.gpu_pytorch()), spawn("cuda")
    tx, rx = sender.dev.sender("few", 1 << 20), receiver.dev.receiver("few")
    for sizes in ([7], [1, 65_536, 65_537, 200_001], list(range(1, 17))):
        sent, message = sender.run(send_few, sender.dev, tx, sizes), rx.recv(timeout=DEADLINE)
        assert [receiver.run(contents, receiver.dev, array) for array in message.data] == sent
        message.release()
