"""A module is more than its state_dict's tensors: caches, ties, extra state and wrappers."""

import copy
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import xipc
from weight_ends import PLACES, WAYS, Ends, runner
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually, torch_device
from xipc.memory.views import Reader
from xipc.transfer import overlaps, staging
from xipc.weights.absences import History
from xipc.weights.pages import encode_catalog

run = pytest.fixture(runner, params=PLACES)


class Cached(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.plain, self.gru = nn.Linear(8, 8), nn.GRU(8, 8)
        self.normed = parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, x):
        return self.normed(self.plain(self.gru(x)[0]))


def update_inside_caches(dev, way):
    place, ends = torch_device(dev), Ends(dev, way)
    engine, x = Cached(0).to(place), torch.ones(2, 8, device=place)
    with torch.no_grad(), torch.autocast(x.device.type), parametrize.cached():
        for seed, on_a_thread in enumerate((False, True), 1):
            wanted = (trainer := Cached(seed).to(place))(x)
            assert not engine(x).equal(wanted)
            if on_a_thread:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(ends.carry, trainer, engine.state_dict()).result(WAIT)
            else:
                ends.carry(trainer, engine)
            assert engine(x).equal(wanted)


@pytest.mark.parametrize("way", WAYS)
def test_new_weights_take_effect_inside_autocast_and_cached_parametrizations(run, way):
    run(update_inside_caches, way)


def test_attached_weights_take_effect_inside_those_too(dev):
    engine, served, x = Cached(0), Cached(1), torch.ones(2, 8)
    with torch.no_grad(), torch.autocast("cpu"), parametrize.cached():
        assert not engine(x).equal(served(x))
        assert dev.attach(engine, dev.export(served, copy=True))(x).equal(served(x))


def tie_what_differs(dev, way):
    place, ends = torch_device(dev), Ends(dev, way)
    tied, values = torch.zeros(1001, device=place), torch.rand(1001, device=place)
    values[5] = torch.nan
    for index in (0, 1000):  # in a whole word, and in the bytes after the last
        (other := values.clone())[index] += 1
        with pytest.raises(xipc.MismatchError, match="'head' shares memory with 'embed'"):
            ends.carry({"embed": values, "head": other}, {"embed": tied, "head": tied})
    with pytest.raises(xipc.MismatchError, match="several elements of 'w'"):
        ends.carry({"w": values}, {"w": tied[:1].expand(1001)})
    with pytest.raises(xipc.MismatchError, match="shares memory"):  # shorter than a word
        ends.carry({"a": values[:1], "b": values[1:2]}, {"a": tied[:1], "b": tied[:1]})
    assert not tied.any()
    ends.carry({"embed": values, "head": values.clone()}, {"embed": tied, "head": tied})
    assert tied.nan_to_num(7).equal(values.nan_to_num(7))


@pytest.mark.parametrize("way", WAYS)
def test_tied_tensors_take_only_equal_values(run, way):
    run(tie_what_differs, way)


@pytest.mark.parametrize("way", WAYS)
def test_ties_on_both_sides_and_fused_columns_are_not_compared(dev, way, monkeypatch):
    monkeypatch.delattr(staging.Staging, "stand_in")
    tied, fused = torch.zeros(4), torch.zeros(5, 3, 4, 6)
    targets = {"in": tied, "out": tied}
    targets |= {f"{n}{m}": fused[:, n, :, m::2] for n in range(3) for m in range(2)}
    weights = {name: torch.rand(each.shape) for name, each in targets.items()}
    weights["out"] = weights["in"]
    Ends(dev, way).carry(weights, targets)
    assert all(each.equal(weights[name]) for name, each in targets.items())


def test_no_two_views_that_share_a_byte_are_taken_to_be_apart(dev):
    chance, reader, apart = random.Random(0), Reader(dev._context), 0
    whole = np.arange(240, dtype="i4")
    for _ in range(1500):
        views = {}
        for name in "abc":
            shaped = whole.reshape(chance.choice([(6, 5, 8), (6, 5, 8), (30, 8), (12, 20)]))
            starts = [chance.randrange(size) for size in shaped.shape]
            view = shaped[tuple(slice(n, None, chance.choice([1, 2, -1, -3])) for n in starts)]
            views[name] = np.broadcast_to(view, (2, *view.shape)) if chance.random() < 0.1 else view
        groups = overlaps.groups_among({name: reader.read(view) for name, view in views.items()})
        group_of = {name: n for n, group in enumerate(groups) for name in group}
        for one, other in itertools.combinations(views, 2):
            together = group_of.get(one, -1) == group_of.get(other, -2)
            assert together or not np.intersect1d(views[one], views[other]).size
            apart += not together
        assert all(n in group_of for n, view in views.items() if np.unique(view).size < view.size)
    assert apart > 500


class Stateful(nn.Linear):
    def __init__(self, state, device=None):
        super().__init__(2, 2, device=device)
        self.state = state

    def get_extra_state(self):
        return copy.deepcopy(self.state)

    def set_extra_state(self, state):
        self.state = state


def stateful(number):
    states = {"scale": number, "mode": ["a"] * number}, torch.empty(0), torch.full((3,), number)
    return nn.Sequential(*map(Stateful, states), Stateful(None))


def states_of(module):
    return repr([layer.state for layer in module])


def send_stateful(dev, way):
    if way == "publish":
        with dev.publisher(way) as pub:
            pub.publish(stateful(2))
            dev.import_("taken", timeout=WAIT)
    elif way == "export":
        dev.export(stateful(2), way, copy=True, readonly=True)
    else:
        with dev.sender(way, 4096) as tx:
            for _ in range(2):
                tx.send_all(stateful(2), direct=way == "direct", timeout=WAIT)


def test_extra_state_is_carried_to_another_process(dev, peer):
    for way in (*WAYS, "export"):
        peer.begin(send_stateful, peer.dev, way)
        engine, loaded = stateful(1), stateful(1)
        if way == "publish":
            (sub := dev.subscriber(way)).update(engine, timeout=WAIT)
            with sub.latest("torch") as snapshot:
                loaded.load_state_dict(snapshot.weights)
            dev.export(None, "taken")
        elif way == "export":
            loaded = dev.attach(engine, way)
            engine[2].state += 0
        else:
            (rx := dev.receiver(way)).recv_into(engine, timeout=WAIT)
            loaded.load_state_dict(dict(rx.recv_all("torch", WAIT)))
        peer.result()
        assert states_of(engine) == states_of(loaded) == states_of(stateful(2)), way


@pytest.mark.parametrize("way", WAYS)
def test_extra_state_on_one_side_only_is_refused_by_its_key(dev, way):
    ends, plain, other = Ends(dev, way), nn.Linear(2, 2), Stateful({"step": 1})
    before = plain.weight.clone(), other.weight.clone()
    for trainer, engine in ((other, plain), (plain, other)):
        with pytest.raises(xipc.MismatchError, match="has the extra state '_extra_state'"):
            ends.carry(trainer, engine)
    assert plain.weight.equal(before[0]) and other.weight.equal(before[1])
    assert ends.carry(other, plain, strict=False).unexpected == ["_extra_state"]
    assert ends.carry(plain, other, strict=False).missing == ["_extra_state"]
    assert other.state == {"step": 1}


def test_state_that_cannot_be_carried_is_refused_by_its_key(dev):
    pub, tx, packed = dev.publisher("w"), dev.sender("c", 64), nn.Linear(2, 2)
    packed.register_state_dict_post_hook(lambda _, state, *rest: state.update(packed=(1, 2)))
    for send in (pub.publish, tx.send_all):
        for state in ({"amax": torch.ones(1)}, object(), bytes(1 << 20)):
            with pytest.raises(ValueError, match=r"cannot send '1\._extra_state'"):
                send(nn.Sequential(Stateful(1), Stateful(state)))
        with pytest.raises(TypeError, match=r"cannot send 'packed'.*a tuple"):
            send(packed)
    for served, empty in ((Stateful(1), nn.Linear(2, 2)), (nn.Linear(2, 2), Stateful(1))):
        with pytest.raises(ValueError, match="lacks '_extra_state'"):
            dev.attach(empty, dev.export(served, copy=True))


def test_a_state_dict_carries_its_extra_state_as_its_module_does(dev):
    trainer, engine = Labelled("new"), Labelled("old")
    Ends(dev, "publish").carry(trainer.state_dict(), engine)
    assert engine.label == "new" and engine.weight.equal(trainer.weight)


class Labelled(nn.Linear):
    def __init__(self, label):
        super().__init__(2, 2)
        self.label = label

    def get_extra_state(self):
        return {"label": self.label}

    def set_extra_state(self, state):
        self.label = state["label"]


@pytest.mark.parametrize("way", WAYS)
def test_select_cannot_part_a_layers_arrays_from_its_extra_state(dev, way):
    def swap(arrays):
        return {f"{1 - int(name[0])}{name[1:]}": array for name, array in arrays.items()}

    trainer, engine = (nn.Sequential(Labelled(n), Labelled(n + 1)) for n in (0, 2))
    with pytest.raises(ValueError, match="cannot move that layer's extra state"):
        (ends := Ends(dev, way)).carry(trainer, engine, select=swap)
    ends.carry(trainer, engine, select=dict)
    assert [layer.label for layer in engine] == [0, 1]


@pytest.mark.parametrize("way", [*WAYS, "attach"])
def test_what_a_module_derives_after_a_load_is_derived_again(dev, way):
    def pack(module, keys):
        calls.append((module, keys.missing_keys))
        if module is engine[0]:
            module.packed = module.weight.detach().T.clone()

    trainer, engine = (nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in "12")
    calls = []
    for module in engine.modules():
        module.register_load_state_dict_post_hook(pack)
    if way == "attach":
        dev.attach(engine, dev.export(trainer, copy=True))
    else:
        Ends(dev, way).carry(trainer, engine)
    assert engine[0].packed.equal(trainer[0].weight.T)
    assert calls == [(module, []) for module in (*engine, engine)]


def test_a_version_that_is_applied_while_its_publisher_is_replaced_was_not_skipped(dev):
    def restart_the_trainer(module, keys):
        hook.remove()
        publishers[0].close()
        publishers.append(dev.publisher("w"))
        eventually(lambda: sub._follower.endings, "the subscriber has followed")

    publishers, sub, engine = [dev.publisher("w")], dev.subscriber("w"), nn.Linear(2, 2)
    hook = engine.register_load_state_dict_post_hook(restart_the_trainer)
    publishers[0].publish(nn.Linear(2, 2))
    sub.update(engine, timeout=WAIT)
    publishers[1].publish({"bias": torch.ones(2)})
    with pytest.raises(xipc.EndOfStreamError):
        sub.update(engine, strict=False, timeout=WAIT)
    assert sub.update(engine, strict=False, timeout=WAIT).missing == ["weight"]


@pytest.mark.parametrize("readonly", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_an_adapter_is_updated_beside_a_resident_base(dev, way, readonly):
    base = dev.attach(nn.Linear(2, 2), dev.export(nn.Linear(2, 2), readonly=readonly, copy=True))
    engine, ends = nn.ModuleDict({"base": base, "lora": nn.Linear(2, 2, False)}), Ends(dev, way)
    address, new = base.weight.data_ptr(), torch.rand(2, 2)
    ends.carry({"lora.weight": new}, engine, strict=False)
    assert engine.lora.weight.equal(new) and base.weight.data_ptr() == address
    with pytest.raises(ValueError, match=r"'base\.weight': it is read-only"):
        ends.carry({"lora.weight": new + 1, "base.weight": new}, engine, strict=False)
    assert engine.lora.weight.equal(new)


class Holder(nn.Module):
    """Its child is called what DDP calls its own."""

    def __init__(self):
        super().__init__()
        self.module, self.weight = Stateful(random.random()), nn.Parameter(torch.rand(2, 2))


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)), Holder())


def wrapped(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    inside = torch.compile(model[0]), checkpoint_wrapper(torch.compile(model[1])), model[2]
    return torch.compile(nn.parallel.DistributedDataParallel(nn.Sequential(*inside)))


def same(one, other):
    return repr(one.state_dict()) == repr(other.state_dict())


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*script_method.* is deprecated")
def test_wrappers_on_either_side_need_no_select(dev, process_group):
    for ends in (Ends(dev, way) for way in WAYS):
        ends.carry(wrapped(trainer := net()), engine := net())
        assert same(trainer, engine)
        ends.carry(trainer := net(), wrapped(engine))
        assert same(trainer, engine)
        trainer, engine = net()[:2], net()[:2]
        parallel = nn.parallel.DistributedDataParallel(torch.compile(trainer))
        ends.carry(iter(parallel.state_dict().items()), torch.compile(engine).state_dict())
        assert same(trainer, engine)
    (pub := dev.publisher("w")).publish(wrapped(trainer := net()))
    with pub, dev.subscriber("w").latest("torch") as snapshot:
        assert snapshot.weights.keys() == trainer.state_dict().keys()
    dev.attach(wrapped(engine := net()), dev.export(wrapped(trainer), copy=True))
    assert same(trainer, engine)
    assert same(
        dev.attach(net()[:2], dev.export(parallel.state_dict(), copy=True)),
        parallel.module._orig_mod,
    )


def test_a_name_that_matches_exactly_wins_over_a_wrapped_one(dev):
    ends, target = Ends(dev, "publish"), torch.zeros(1)
    weights = {"w": torch.ones(1), "module.w": torch.full((1,), 2.0)}
    assert ends.carry(weights, {"w": target}, strict=False).unexpected == ["module.w"]
    with pytest.raises(xipc.MismatchError, match="both with and without a wrapper"):
        ends.carry({"_orig_mod.w": target + 5, "module.w": target + 6}, {"w": target})
    assert target.item() == 1


def test_a_tensordict_serves_as_weights(dev):
    from tensordict import TensorDict, lazy_stack
    from tensordict.nn import TensorDictParams

    def params(module):
        return TensorDictParams(TensorDict.from_module(module))

    forms = [TensorDict.from_module, params, lambda module: module]
    for ends in (Ends(dev, way) for way in WAYS):
        for sent_as, taken_as in itertools.product(forms, repeat=2):
            trainer, engine = net()[:2], net()[:2]
            ends.carry(sent_as(trainer), taken_as(engine))
            assert same(trainer, engine)
    assert same(dev.attach(net()[:2], TensorDict.from_module(trainer)), trainer)
    for weights in (TensorDict.from_module(trainer), TensorDict.from_module(trainer).to_dict()):
        assert same(dev.attach(net()[:2], dev.export(weights, copy=True)), trainer)
    stack = TensorDict(all=lazy_stack([TensorDict(w=torch.full((2,), n)) for n in (1.0, 2.0)]))
    ends.carry(stack, {"all.w": (dense := torch.zeros(2, 2))})
    assert dense.tolist() == [[1, 1], [2, 2]]
    with pytest.raises(ValueError, match=r"'all\.w': a LazyStackedTensorDict gives out a copy"):
        ends.carry({"all.w": dense}, stack)
    with pytest.raises(TypeError, match=r"'a\.note' is not a tensor"):
        ends.tx.publish(TensorDict(a={"w": dense, "note": "text"}))


def test_no_tensor_of_a_tensordict_is_left_out(dev):
    from tensordict import TensorDict, TensorDictParams, lazy_stack

    ends, ones, own = Ends(dev, "publish"), torch.ones(2), {"w": torch.zeros(2)}
    ends.carry(TensorDict(w=ones).memmap(), own)
    assert own["w"].equal(ones)
    with pytest.raises(ValueError, match="only some members of the stack have 'bias'"):
        ends.carry(lazy_stack([TensorDict(w=ones, bias=ones), TensorDict(w=ones)]), own)
    trainer, engine = nn.Linear(2, 2), nn.Linear(2, 2)
    for module, scale in ((trainer, 7.0), (engine, 1.0)):
        module.register_buffer("scale", torch.tensor(scale), persistent=False)
    assert dev.attach(engine, dev.export(TensorDict.from_module(trainer), copy=True)).scale == 7
    loss = nn.ModuleDict({"params": TensorDictParams(TensorDict(w=ones))})
    with pytest.raises(ValueError, match=r"'params' is a TensorDictParams.*update"):
        dev.attach(loss, dev.export(loss, copy=True))


def test_tensordict_is_not_imported_for_other_weights(python):
    program = (
        "import sys, xipc; dev = xipc.open('host');"
        "dev.publisher('w').publish([('w', dev.alloc(1))]);"
        "print('tensordict' in sys.modules)"
    )
    assert python("-c", program, timeout=120).stdout == "False\n"


def test_the_record_of_absent_names_is_bounded_and_errs_towards_an_error(dev):
    layout, history = Reader(dev._context).read(torch.ones(1)).layout, History()
    for version in range(1, 13):
        names = [f"{version}.{n}" for n in range(1000)]
        history = history.then(
            version, version, encode_catalog(names, [layout] * 1000, [0] * 1000), ()
        )
    assert len(history.absences.last_in) < 5000
    assert "skipped version" in history.absences.lost_after(0, ["1.0"])
    assert not history.absences.lost_after(10, ["1.0"])


@pytest.mark.parametrize("answer", ["int8", 5, []])
def test_a_function_that_returns_no_dtype_is_named_and_starts_nothing(dev, answer):
    pub, tx = dev.publisher("w", dtype=lambda *_: answer), dev.sender("c", 64)
    rx, weights = dev.receiver("c"), {"w": torch.ones(1)}
    for send in (pub.publish, lambda weights: tx.send_all(weights, dtype=lambda *_: answer)):
        with pytest.raises(ValueError, match="cannot cast 'w' to what dtype= returned"):
            send(weights)
    assert pub.version == 0 and not rx.poll()


def test_open_takes_pytorchs_names_for_devices(dev, cuda_peer):
    for device in (torch.device("cpu"), "cpu"):
        with xipc.open(device=device) as one, xipc.open(device) as other:
            assert one.backend == other.backend == "host"
    for device, cause in (("cuda:0", "'host' does not drive"), ("cuda:x", 'or like "cuda:1"')):
        with pytest.raises(ValueError, match=cause):
            xipc.open("host", device)
    assert cuda_peer.run(opened_as, "cuda:0", "cuda", "cpu") == ["cuda:0", "cuda:0", "host:0"] * 2
    with pytest.raises(xipc.BackendUnavailableError, match="there is no device 63"):
        cuda_peer.run(opened_as, "cuda:63")


def opened_as(*names):
    return [str(xipc.open(device=each)._context) for each in (*names, *map(torch.device, names))]
