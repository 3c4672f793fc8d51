"""Giving a module on the meta device its weights."""

import pytest
import torch
from torch import nn


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.empty(4), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.steps.copy_(torch.arange(4.0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.table = nn.Embedding(6, 4), nn.BatchNorm1d(4), Table()
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.full((4,), 3.0, device="cpu"), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)) * self.table.steps + self.shift)


class Wrapper(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), device="meta")

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return cls()


def skeleton():
    with torch.device("meta"):
        return Net()


@pytest.fixture
def trained():
    net = Net()
    net(torch.arange(6))  # moves the running statistics
    return net.eval()


def attach_and_run(dev, name):
    net = dev.attach(skeleton(), name)
    shared = {dev.inspect(tensor).base for tensor in net.state_dict().values()}
    return net(torch.arange(6)).tolist(), net.head.weight is net.embed.weight, len(shared)


@pytest.mark.parametrize("stored", ["head.weight", "embed.weight", "both", "two copies"])
def test_a_module_gets_shared_weights_with_ties_and_buffers_right(dev, peer, trained, stored):
    weights = {**trained.state_dict(), "unused": torch.ones(1), "step": 7}
    if stored == "two copies":
        weights["head.weight"] = weights["head.weight"].clone()
    elif stored != "both":
        del weights["head.weight" if stored == "embed.weight" else "embed.weight"]
    dev.export(weights, "net", readonly=True, copy=True)
    assert peer.run(attach_and_run, peer.dev, "net") == (trained(torch.arange(6)).tolist(), True, 1)


def test_a_module_takes_the_exports_dtype_follows_its_writes_and_keeps_its_own(dev):
    weight = torch.from_dlpack(dev.empty((2, 2), "bfloat16")).fill_(1)
    layer = nn.Linear(2, 2, device="meta")
    layer.bias = nn.Parameter(torch.zeros(2))
    imported = dev.import_(dev.export({"kernel": weight}), framework="torch")
    with pytest.raises(ValueError, match=r"lacks 1 .*bias"):
        dev.attach(layer, {"weight": imported["kernel"]})
    with pytest.raises(TypeError, match='framework="torch"'):
        dev.attach(layer, dev.import_(dev.export({"weight": weight})), strict=False)
    lacking = pytest.warns(UserWarning, match="lacks 1 .*'bias'.*match nothing: 'Bias'")
    with torch.device("meta"), torch.inference_mode(), lacking:
        dev.attach(layer, {"weight": imported["kernel"], "Bias": torch.ones(2)}, strict=False)
    weight.fill_(2)
    assert (layer.weight.dtype, layer.weight.sum().item()) == (torch.bfloat16, 8)
    assert (layer.weight.requires_grad, layer.bias.requires_grad) == (False, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del weights['norm.running_var']", r"lacks 1 .*norm\.running_var"),
        ("weights['norm.bias'] = torch.ones(5)", r"'norm.bias' has the shape \[5\].*\[4\]"),
        ("weights['head.weight'] = torch.ones(6, 4)", "ties 'embed.weight' to 'head.weight'"),
        ("net.table.reset_parameters = lambda: None", "'table.steps' is on the meta device"),
        ("net.norm.scale = torch.ones(1, device='meta')", "'norm.scale' is on the meta device"),
        ("net.norm.bias.scale = torch.ones(1, device='meta')", "'norm.bias.scale' is on the meta"),
        ("net.norm.running_var = Wrapper()", "'norm.running_var' is a Wrapper, which wraps"),
        ("weights = list(weights.values())", "a list, not a dict"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(dev, trained, change, cause):
    names = {"weights": trained.state_dict(), "net": skeleton(), "torch": torch, "Wrapper": Wrapper}
    exec(change, names)
    handle = dev.export(names["weights"], copy=True)
    with pytest.raises(ValueError, match=cause):
        dev.attach(names["net"], handle)
    assert all(tensor.is_meta for tensor in names["net"].state_dict().values())
    dev.wait_released(handle, 30)


class Sharded(nn.Parameter):
    __slots__ = ("rank",)

    def __new__(cls, data, *, rank):
        made = super().__new__(cls, data)
        made.rank = rank
        return made


def test_tensors_keep_their_classes_and_attributes(dev, trained):
    net = skeleton()
    net.norm.weight = Sharded(net.norm.weight.data, rank=3)
    net.norm.weight.loader, net.embed.weight.output_dim = print, 0
    net.norm.running_var.frozen = net.table.steps.frozen = True
    weights = dev.import_(dev.export(trained.state_dict(), copy=True), framework="torch")
    dev.attach(net, weights)
    weight = net.norm.weight
    assert (type(weight), weight.rank, weight.loader) == (Sharded, 3, print)
    assert weight.data_ptr() == weights["norm.weight"].data_ptr()
    assert (type(net.head.weight), net.head.weight.output_dim) == (nn.Parameter, 0)
    assert net.norm.running_var.frozen and net.table.steps.frozen
    assert not vars(weights["norm.running_var"])
    assert net(torch.arange(6)).equal(trained(torch.arange(6)))


def test_only_a_module_is_taken(dev):
    with pytest.raises(TypeError, match="not dict"):
        dev.attach({}, "never served")
