"""Weight sync with PyTorch's modules, generators and DTensors."""

import gc
import itertools
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from inspect import CO_GENERATOR

import numpy as np
import pytest

import standins
import xipc
from gpu_tensors import upload
from in_peer import runs_in
from weight_ends import PLACES, WAYS, Ends, runner
from xipc.channel import loans
from xipc.contract.peer import DEADLINE, WAIT
from xipc.contract.probes import (
    MOMENT,
    eventually,
    filled,
    footprint,
    footprint_within,
    held_stream,
    pattern,
    torch_device,
)
from xipc.memory.views import Reader

run = pytest.fixture(runner, params=PLACES)


def language_model(dev, seed, dtype="float32"):
    import torch
    from torch import nn

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(300, 16), nn.BatchNorm1d(16), nn.Linear(16, 300))
    model[2].weight = model[0].weight
    model[1].num_batches_tracked += seed
    model[1].running_mean.uniform_()
    return model.to(torch_device(dev), getattr(torch, dtype))


def sync_modules(dev, way):
    import torch

    ends, engine = Ends(dev, way, torch.bfloat16), language_model(dev, 0, "bfloat16")
    addresses = [tensor.data_ptr() for tensor in engine.state_dict().values()]
    for step in (1, 2, 3):
        trainer = language_model(dev, step)
        given = [trainer, trainer.state_dict(), iter(trainer.state_dict().items())][step - 1]
        loss = engine[2](engine[0].weight[:1]).sum()
        ends.carry(given, engine)
        expected = trainer.bfloat16().state_dict()
        assert all(tensor.equal(expected[name]) for name, tensor in engine.state_dict().items())
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
    assert [tensor.data_ptr() for tensor in engine.state_dict().values()] == addresses
    left = ends.carry(trainer.named_parameters(), engine, strict=False)
    assert (left.missing, left.unexpected) == ([f"1.{name}" for name in engine[1]._buffers], [])


@pytest.mark.parametrize("way", WAYS)
def test_an_fp32_module_updates_a_bf16_one_in_place(run, way):
    run(sync_modules, way)


def shard_and_fuse(dev, way):
    import torch

    place = torch_device(dev)
    weights = {name: torch.from_dlpack(dev.empty((64, 48), "float32")) for name in "qko"}
    ends, fused, out = Ends(dev, way), torch.zeros(64, 48).to(place), torch.zeros(64, 24).to(place)
    targets = {"attn.q": fused[:32], "attn.k": fused[32:], "attn.o": out.T}
    for rank in (0, 0, 0, 1, 1):
        for tensor in weights.values():
            tensor.uniform_()

        def select(given, rank=rank):
            rows = {f"attn.{name}": given[name].chunk(2)[rank] for name in "qk"}
            return {**rows, "attn.o": given["o"].chunk(2, dim=1)[rank].T}

        ends.carry(weights, targets, select=select)
        assert all(tensor.equal(select(weights)[name]) for name, tensor in targets.items())
    with pytest.raises(ValueError, match=r"not a view.*To fuse"):
        ends.carry(weights, {"qk": fused}, select=lambda w: {"qk": torch.cat([w["q"], w["k"]])})


@pytest.mark.parametrize("way", WAYS)
def test_a_tensor_parallel_engine_takes_its_shards(run, way):
    run(shard_and_fuse, way)


def test_a_select_that_needs_the_values_of_a_transfer_is_refused(dev):
    import torch

    ends, target = Ends(dev, "ring"), {"w": torch.zeros(4)}
    with pytest.raises(ValueError, match="only their shapes"):
        ends.carry({"w": torch.ones(4)}, target, select=lambda w: {"w": w["w"].mul_(2)})


def test_numpy_arrays_are_cast_selected_and_lent_read_only(dev):
    ends, source = Ends(dev, "publish", np.float32), np.arange(12, dtype="f2").reshape(3, 4)
    target = np.zeros((4, 2), "f2")
    ends.carry({"w": source}, {"t": target}, select=lambda w: {"t": w["w"][::-2].T}, cast=True)
    assert target.tolist() == source[::-2].T.tolist()
    with ends.rx.latest("numpy") as snapshot, pytest.raises(ValueError, match="read-only"):
        snapshot.weights["w"][0] = 1


def test_a_loader_may_keep_views_until_its_block_ends(dev):
    pub, sub = dev.publisher("w"), dev.subscriber("w")
    trainer, engine = language_model(dev, 1), language_model(dev, 0)
    pub.publish(trainer)
    with sub.latest("torch") as snapshot:
        kept = snapshot.weights
        for seed in range(2, 6):
            pub.publish(language_model(dev, seed))
        engine.load_state_dict(kept)
        assert kept["0.weight"].data_ptr() == kept["2.weight"].data_ptr()
    assert engine[2].bias.equal(trainer[2].bias)


def test_a_state_dict_that_copies_is_no_place_to_receive_into(dev):
    def doubled(module, state, *rest):
        state["2.bias"] = state["2.bias"] * 2

    (engine := language_model(dev, 0)).register_state_dict_post_hook(doubled)
    with pytest.raises(ValueError, match=r"'2\.bias': the module's state_dict makes a copy"):
        Ends(dev, "publish").carry(language_model(dev, 1), engine)


def odd_ones_among_the_usual(dev, way):
    """Yields one tensor again and again, with whatever C must hand back in between."""
    import torch

    place, expected = torch_device(dev), {}
    scratch = torch.empty(40, 24, device=place)
    makers = [
        lambda: scratch,
        lambda: scratch,
        lambda: scratch.T,
        lambda: scratch[0, 1:],
        lambda: scratch[:0],
        lambda: scratch.int(),
        lambda: scratch.repeat(9, 1),
        lambda: scratch.cpu().numpy(),
        lambda: torch.nn.Parameter(scratch.half()),
        lambda: torch.complex(scratch, scratch)[0, 0],
    ]

    def weights():
        for number in range(700):
            scratch.uniform_()
            array = makers[number % len(makers) if number < 60 else 3]()
            value, name = torch.as_tensor(array).detach().clone(), f"{'ü' * (number % 300)}{number}"
            expected[name] = (value.bfloat16() if value.is_floating_point() else value).to(place)
            yield name, array

    list(weights())
    targets = {name: torch.zeros_like(value) for name, value in expected.items()}
    ends = Ends(dev, way, "bfloat16", slot_bytes=1 << 14 if way == "ring" else 1 << 20)
    for _ in range(2):
        ends.carry(weights(), targets)
        assert [name for name, value in expected.items() if not value.equal(targets[name])] == []


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.asan
def test_a_generator_may_yield_anything_and_refill_it(run, way):
    run(odd_ones_among_the_usual, way)


@pytest.mark.parametrize("size", [0, 2])
def test_a_generators_names_may_fill_a_slots_header(dev, size):
    import torch

    names = [str(n).ljust(460, "n") for n in range(1000)]
    tx, rx = dev.sender("weights", 1 << 20, slots=8), dev.receiver("weights")
    tx.send_all(((name, torch.ones(size)) for name in names), timeout=30)
    got = [(name, array.sum().item()) for name, array in rx.recv_all("torch", timeout=30)]
    assert got == [(name, size) for name in names]


@pytest.mark.parametrize("way", ["ring", "publish"])
def test_a_generators_usual_tensors_are_neither_read_in_python_nor_kept(dev, way, monkeypatch):
    import torch

    reads, alive, read = [], weakref.WeakSet(), Reader.read
    ends, targets = Ends(dev, way), {str(n): torch.zeros(4) for n in range(10)}

    def weights():
        for name in targets:
            assert not alive
            alive.add((made := [torch.full((4,), float(name))])[0].untyped_storage())
            yield name, made.pop()

    for _ in range(2):
        ends.carry(weights(), targets)
    monkeypatch.setattr(Reader, "read", lambda *args: reads.append(1) or read(*args))
    ends.carry(weights(), targets)
    assert (len(reads), targets["9"].tolist()) == (1, [9] * 4)


@pytest.mark.parametrize(
    ("weights", "error", "cause"),
    [
        (lambda t: t, TypeError, "not a Tensor"),
        (lambda t: 7, TypeError, "a PyTorch module or .* not a int"),
        (lambda t: iter([t]), TypeError, r"yield \(name, array\) pairs, not a Tensor"),
        (lambda t: iter([("a", t), ("b", t), ("b", t)]), ValueError, "named 'b'"),
        (lambda t: iter([("a", t), (3, t)]), TypeError, "name is a str"),
        (lambda t: iter([("a", t), ("b", t.to("meta"))]), TypeError, "cannot send 'b'"),
    ],
)
def test_wrong_weights_are_named_and_cost_no_version(dev, weights, error, cause):
    import torch

    pub = dev.publisher("w")
    with pytest.raises(error, match=cause):
        pub.publish(weights(torch.ones(2)))
    assert pub.publish({}) == 1


def test_wrong_options_are_named(dev):
    tx = dev.sender("c", 8)
    for call, cause in (
        (lambda: dev.publisher("w", dtype="int8"), "dtype must be float32, bfloat16"),
        (lambda: dev.publisher("w", snapshots=0), "snapshots must be from 1 to 64"),
        (lambda: tx.send_all({}, direct=1), "direct must be True or False"),
        (lambda: dev.receiver("c").recv_into({}, 5.0), "cast and strict must be"),
        (lambda: dev.receiver("c").recv_into({}, select={}), "select must be callable"),
    ):
        with pytest.raises((TypeError, ValueError), match=cause):
            call()


def test_a_remembered_plan_follows_the_models_and_the_options(dev):
    import torch

    ends, source, target = Ends(dev, "publish"), torch.rand(4), torch.zeros(4, dtype=torch.half)
    ends.carry({"w": source}, {"w": target}, cast=True)
    with pytest.raises(ValueError, match="pass cast=True"):
        ends.carry({"w": source}, {"w": target})
    ends.carry(
        {"pad": torch.rand(100), "w": source.add_(1)}, {"w": target}, cast=True, strict=False
    )
    ends.carry(
        {"w": source.add_(1), "pad": torch.rand(100)}, {"w": target}, cast=True, strict=False
    )
    assert target.equal(source.half())
    both = torch.complex(source, source)
    ends.carry({"w": both.imag}, {"w": target}, cast=True)
    with pytest.raises(ValueError, match="negated"):
        ends.carry({"w": both.conj().imag}, {"w": target}, cast=True)
    ends.carry({"w": source}, {"w": target}, cast=True)
    with pytest.raises(ValueError, match="negated"):
        ends.carry({"w": torch._neg_view(source)}, {"w": target}, cast=True)


@pytest.mark.parametrize("place", [0, 5, 6, 12, 18, 27, 39])
def test_one_changed_tensor_among_many_is_noticed(dev, place):
    import torch

    pub, weights = dev.publisher("w"), {str(n): torch.ones(4) for n in range(40)}
    usual = weights[name := str(place)]
    for odd, cause in ((torch._neg_view(usual), "negated"), (None, "NoneType")):
        pub.publish(weights)
        with pytest.raises((TypeError, ValueError), match=f"'{name}'.*{cause}"):
            pub.publish({**weights, name: odd})


@runs_in("peer")
def test_a_process_may_first_publish_inside_a_transform(dev):
    import torch

    pub, sub = dev.publisher("w"), dev.subscriber("w")
    weights, target = {"w": torch.ones(4)}, {"w": torch.zeros(4)}

    def loss(x):
        pub.publish(weights)
        pub.publish(weights)
        return x.sum()

    torch.func.grad(loss)(torch.ones(1))
    sub.update(target)
    assert target["w"].equal(weights["w"])


def test_a_direct_transfer_that_goes_through_the_ring_holds_its_tensors(dev):
    import torch

    tx, rx = dev.sender("w", 256), dev.receiver("w")
    source, target = torch.ones(1000), torch.zeros(1000)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(tx.send_all, {"w": source}, direct=True, timeout=WAIT)
        eventually(lambda: tx._checked().published == tx.slots, "the ring is full")
        storage = weakref.ref(source.untyped_storage())
        source.data = torch.zeros(1)
        held = storage() is not None
        rx.recv_into({"w": target}, timeout=WAIT)
        sending.result()
    assert (held, target.sum()) == (True, 1000)


def test_ctrl_c_in_an_update_still_writes_all_of_it(dev, monkeypatch):
    ends, driver, calls = Ends(dev, "publish"), dev._context.driver, []
    ends.tx.publish({name: np.ones(4) for name in "abc"})
    targets, copy = {name: np.zeros(4) for name in "abc"}, driver.copy

    def interrupted(*args):
        calls.append(copy(*args))
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(driver, "copy", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ends.rx.update(targets)
    assert [array.sum() for array in targets.values()] == [4, 4, 4]
    assert not ends.tx._versions._readers(0)


def test_no_ctrl_c_leaves_a_snapshot_held(dev):
    pub, sub, own = dev.publisher("w", 1), dev.subscriber("w"), {"w": np.zeros(4)}

    def lend():
        with sub.latest():
            pass

    def interrupt(frame, event, argument):
        nonlocal steps
        if not (steps := steps - (event == "call" and not frame.f_code.co_flags & CO_GENERATOR)):
            raise KeyboardInterrupt

    for call in (lambda: sub.update(own), lend):
        for first in itertools.count(1):
            pub.publish({"w": np.full(4, float(first))}, timeout=1)
            steps = first
            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                call()
                sys.setprofile(None)
            if steps > 0:
                break
        assert first > 30


def test_a_loader_cannot_write_to_a_direct_senders_arrays(dev):
    import torch

    tx, rx = dev.sender("w", 256), dev.receiver("w")
    own = torch.from_dlpack(dev.empty(4, "float32")).zero_()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(tx.send_all, {"w": own}, direct=True, timeout=WAIT)
        assert [view.add_(1).sum() for _, view in rx.recv_all("torch", WAIT)] == [4]
        sending.result()
    assert not own.any()


def test_a_cpu_array_may_be_refilled_once_a_direct_send_has_returned(dev, peer):
    tx, rx = dev.sender("w", 256, slots=8), peer.dev.receiver("w")
    (own := np.asarray(dev.empty(3, "uint8")))[:] = 1
    landed, (theirs, gate) = peer.dev.alloc(3), peer.run(held_stream, peer.dev)
    opening = threading.Timer(2 * MOMENT, dev.import_(peer.dev.export(gate)).set, [1])
    opening.start()
    peer.begin(rx.recv_into, {"w": landed}, stream=theirs, timeout=WAIT)
    tx.send_all({"w": own}, direct=True, stream=dev.stream(), timeout=WAIT)
    own[:] = 2
    peer.result()
    assert landed.read(stream=theirs) == b"\1\1\1"


def test_what_an_update_could_not_use_is_still_to_come(dev):
    def failing():
        raise ZeroDivisionError
        yield

    pub, sub, own = dev.publisher("w", 1), dev.subscriber("w"), {"w": np.zeros(4)}
    pub.publish({"w": np.ones(4)})
    with pytest.raises(ZeroDivisionError):
        pub.publish(failing())
    with pytest.raises(ValueError, match="none of the names match"):
        sub.update(iter([]), strict=False)
    with sub.latest(timeout=WAIT):
        pub.close()
        time.sleep(MOMENT)
    assert (sub.update(own).version, own["w"].sum()) == (1, 4)


def test_selects_own_error_says_what_was_written(dev):
    weights = {name: np.ones(4096, "u1") for name in "abc"}

    def select(given):
        return {**given, "a": given["a"]}

    with pytest.raises(KeyError, match=r"(?s)Written: 'a'.*a few arrays at a time") as caught:
        Ends(dev, "ring").carry(iter(weights.items()), weights, select=select)
    assert (caught.value.written, caught.value.damaged) == (["a"], [])


def snapshots_mapped():
    sizes = [line.split()[0].split("-") for line in open("/proc/self/maps") if "memfd:" in line]  # noqa: SIM115
    return sum(int(end, 16) - int(start, 16) == 3 << 20 for start, end in sizes)


def test_an_idle_subscriber_keeps_only_a_dead_publishers_last_version(dev, peer):
    pub = peer.dev.publisher("w")
    sub, weights = dev.subscriber("w"), {"w": peer.dev.alloc(3 << 20)}
    for _ in range(2):
        pub.publish(weights)
    eventually(lambda: snapshots_mapped() == 2, "both are mapped")
    peer.kill()
    eventually(lambda: snapshots_mapped() == 1, "the older one is unmapped")
    assert sub.update({"w": np.zeros(3 << 20, "u1")}).version == 2
    eventually(lambda: snapshots_mapped() == 0, "the last one is unmapped once it is taken")
    with pytest.raises(xipc.PeerLostError):
        sub.poll()


@runs_in("peer")
def test_dropped_ends_leave_nothing_behind(dev):
    def use():
        pub, sub = dev.publisher("w"), dev.subscriber("w")
        pub.publish({"w": np.ones(4)})
        assert sub.update({"w": np.ones(4)})

    def at_rest():
        gc.collect()
        threads = [thread.name for thread in threading.enumerate()]
        return not dev._services and not {"xipc-subscriber", "xipc-watcher"} & set(threads)

    use()
    eventually(at_rest, "the first pair has gone")
    before = footprint()
    use()
    eventually(lambda: at_rest() and footprint_within(before), "the second pair has left nothing")


def test_a_subscriber_on_another_gpu_reads_through_peer_access(spawn):
    trainer, engine = (spawn("cuda", **standins.standin_cuda()) for _ in range(2))
    pub, other = trainer.dev.publisher("w"), engine.run(xipc.open, "cuda", 1)
    sub, own = other.subscriber("w"), {"w": other.alloc(3), "x": other.alloc(3)}
    for data in (b"one", b"two", b"six"):
        pub.publish(dict.fromkeys(own, filled(trainer.dev, data)))
        assert sub.update(own, timeout=WAIT)
        assert [(array.read(), array.device) for array in own.values()] == [(data, 1)] * 2


def test_a_subscriber_of_another_backend_is_told_so(dev, spawn):
    _pub = (trainer := spawn("cuda")).dev.publisher("w")
    with pytest.raises(xipc.InvalidHandleError, match="backend 'cuda', and this Device 'host'"):
        dev.subscriber("w")
    assert trainer.output() == ""


FORKING = """
import os, xipc
with xipc.open("host") as dev, dev.publisher("w", 1) as pub, dev.subscriber("w") as sub:
    pub.publish({})
    sub.update({})
    with sub.latest():
        if child := os.fork():
            os.waitpid(child, 0)
        for call in (pub.publish, sub.update) if child else ():
            try:
                print(call({}, timeout=0))
            except xipc.WaitTimeoutError:
                print("still held")
        try:
            child or sub.update({})
        except xipc.ClosedError:
            print("refused", flush=True)
"""


def test_a_forked_child_neither_uses_nor_lets_go_of_its_parents_version(python):
    result = python("-W", "ignore", "-c", FORKING, timeout=DEADLINE)
    assert (result.stdout.splitlines(), result.stderr) == (["refused", "still held", "None"], "")


def test_ls_shows_a_publisher(dev, python):
    with dev.publisher("w"), dev.subscriber("w"):
        assert "publisher 'w'" in python("-m", "xipc", "ls", COLUMNS="200").stdout


# PyTorch's GPU tensors: where there is no GPU, an imitation's on the stand-in driver.


class Trainer:
    SIZES = (4096, 3 << 20, 33, 3 << 20)

    def __init__(self, asks_ahead):
        import torch

        self.torch, self.tensors = torch, {}
        if asks_ahead:
            loans._WORTH_A_THREAD = 1

    def replace(self, step):
        """With new allocations, most likely at the addresses of the old."""
        torch = self.torch
        if standins.HAS_GPU:
            self.tensors.clear()
            torch.cuda.empty_cache()
        for tensor in () if standins.HAS_GPU else self.tensors.values():
            torch.free(tensor)
        for number, size in enumerate(self.SIZES):
            self.tensors[str(number)] = upload(pattern(size, step + number))

    def send(self, tx, lazily):
        before = tx._checked().published
        weights = iter(self.tensors.items()) if lazily else self.tensors
        tx.send_all(weights, direct=True, timeout=WAIT)
        return tx._checked().published - before


@pytest.mark.parametrize(
    "allocator", ["", pytest.param("expandable_segments:True", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("asks_ahead", [False, True])
def test_a_frameworks_memory_is_lent_and_followed_when_it_is_replaced(spawn, allocator, asks_ahead):
    sender = spawn("cuda", **standins.gpu_pytorch(), PYTORCH_CUDA_ALLOC_CONF=allocator)
    receiver, trainer = spawn("cuda"), sender.run(Trainer, asks_ahead)
    tx, rx = sender.dev.sender("w", 4 << 20), receiver.dev.receiver("w")
    targets = {str(n): receiver.dev.alloc(size) for n, size in enumerate(Trainer.SIZES)}
    slots = []
    for step, lazily in ((0, False), (0, False), (10, False), (20, True)):
        if step or not slots:
            trainer.replace(step)
        receiver.begin(rx.recv_into, targets, timeout=WAIT)
        slots.append(trainer.send(tx, lazily))
        receiver.result()
        assert all(t.read() == pattern(t.nbytes, step + int(n)) for n, t in targets.items())
    assert slots == [4, 3, 4, 3]  # one more each time that there is something to map


@pytest.mark.gpu
@runs_in("cuda_peer")
def test_a_generator_that_is_ahead_of_the_gpu_takes_about_one_tensor(dev):
    import torch

    pub, one = dev.publisher("p", dtype="bfloat16"), 64 << 20
    master = torch.ones(one // 4, device="cuda")
    pub.publish((str(n), master + n) for n in range(16))
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda._sleep(1 << 28)
    pub.publish((str(n), master + n) for n in range(16))
    assert (torch.cuda.max_memory_allocated() - before) / one <= 2


@pytest.mark.gpu
@runs_in("cuda_peer")
def test_a_graph_stays_valid_across_updates(dev):
    import torch

    ends, engine = Ends(dev, "publish"), torch.nn.Linear(8, 8).cuda().requires_grad_(False)
    probe, graph = torch.rand(1, 8).cuda(), torch.cuda.CUDAGraph()
    engine(probe)
    with torch.cuda.graph(graph):
        answer = engine(probe)
    for _ in range(3):
        ends.carry(trainer := torch.nn.Linear(8, 8).cuda(), engine)
        graph.replay()
        assert answer.allclose(trainer(probe))


def lend_and_take_back(dev, tx):
    import torch

    free = torch.cuda.mem_get_info()[0]
    weights = {"w": torch.ones(1 << 30, dtype=torch.uint8, device="cuda")}
    tx.send_all(weights, direct=True, timeout=WAIT)
    del weights
    tx.release_mappings()
    torch.cuda.empty_cache()
    return free - torch.cuda.mem_get_info()[0]


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["", "expandable_segments:True"])
def test_after_release_mappings_pytorch_gives_the_memory_back(spawn, allocator):
    """It counts the whole GPU's memory, so it needs the GPU to itself."""
    sender, receiver = spawn("cuda", PYTORCH_CUDA_ALLOC_CONF=allocator), spawn("cuda")
    tx, rx = sender.dev.sender("w", 1 << 20), receiver.dev.receiver("w")
    receiver.begin(rx.recv_into, {"w": receiver.dev.alloc(1 << 30)}, timeout=WAIT)
    assert sender.run(lend_and_take_back, sender.dev, tx) < 1 << 29


@pytest.mark.parametrize("call", ["recv_all", "recv_into"])
def test_ten_times_the_tied_arrays_take_ten_times_the_steps(dev, call):
    tx, rx = dev.sender("c", 1024), dev.receiver("c")

    def steps(count):
        arrays, lines = [np.ones(64, "f4") for _ in range(count)], itertools.count()
        tied = {f"{side}{n}": array for side in "ab" for n, array in enumerate(arrays)}

        def note(frame, event, argument):
            next(lines)
            return note

        with ThreadPoolExecutor(1) as pool:
            sent = tied if call == "recv_all" else ((name, np.ones(64, "f4")) for name in tied)
            sending = pool.submit(tx.send_all, sent, timeout=WAIT)
            sys.settrace(note)
            try:
                list(rx.recv_all(timeout=WAIT)) if call == "recv_all" else rx.recv_into(tied)
            finally:
                sys.settrace(None)
            sending.result()
        return next(lines)

    few = steps(60)
    assert steps(600) < 13 * few
