"""Containers that arrive as themselves, and what arrives where they cannot."""

import enum
import sys
import warnings
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field, make_dataclass
from typing import Any, NamedTuple

import pytest

import xipc
from xipc.contract.peer import DEADLINE
from xipc.sharing.protocol import tree


@xipc.register
class Mode(enum.Enum):
    TRAIN, SERVE = range(1), range(2)


@xipc.register
class Rights(enum.IntFlag):
    READ, WRITE = 1, 2


@xipc.register
class Pair(NamedTuple):
    left: Any
    right: Any


@xipc.register
@dataclass
class Sample:
    pixels: Any
    scale: int
    tags: list = field(default_factory=list)

    def __post_init__(self):
        self.scale *= 2
        self.derived = self.scale + 1


@xipc.register(name="cell")
@dataclass(frozen=True, slots=True)
class Cell:
    value: Any


class Scaled:
    def __init__(self, tensor, unit):
        self.tensor, self.unit = tensor, unit

    def __repr__(self):
        return f"Scaled({self.tensor}, {self.unit!r})"


class Sorted(dict):
    """Its children in the pytree are not its values in order."""


def register_nodes():
    from torch.utils import _pytree

    if Scaled not in _pytree.SUPPORTED_NODES:
        _pytree.register_pytree_node(
            Scaled, lambda s: ([s.tensor], s.unit), lambda children, unit: Scaled(*children, unit)
        )
        _pytree.register_pytree_node(
            Sorted,
            lambda d: ([d[key] for key in sorted(d)], sorted(d)),
            lambda children, keys: Sorted(zip(keys, children, strict=True)),
        )


def spell(value):
    return f"{value!r} {[type(each).__name__ for each in value.values()]}"


def carry(dev, peer, road, root):
    """What the peer's `spell` says of it."""
    if road == "export":
        return peer.run(imported, peer.dev, dev.export(root, copy=None))
    if road == "channel":
        end, theirs = dev.sender("road", 1 << 16), peer.dev.receiver("road")
        end.send(root, meta=Mode.SERVE)
        return peer.run(taken, theirs.recv("torch", DEADLINE))
    end, theirs = dev.queue("road", create=True, nbytes=1 << 16), peer.dev.queue("road")
    end.put(root, meta=Mode.SERVE)
    return peer.run(taken, theirs.get("torch", DEADLINE))


def imported(dev, handle):
    return spell(dev.import_(handle, framework="torch"))


def taken(message):
    with message:
        assert message.meta is Mode.SERVE
        return spell(message.data)


def prepare():
    import transformers  # noqa: F401

    register_nodes()


def test_classes_arrive_as_themselves_by_every_road(dev, peer):
    import torch
    from transformers import BatchEncoding, BatchFeature
    from transformers.generation import GenerateDecoderOnlyOutput
    from transformers.modeling_outputs import BaseModelOutput

    prepare()
    peer.run(prepare)
    ones = torch.ones(2, 2)
    root = {
        "dataclass": Sample(Pair(ones, Cell(ones + 1)), 3, [Mode.TRAIN]),
        "keys": {Mode.SERVE: 1, Pair(1, Rights.READ): Rights.READ | Rights.WRITE},
        "node": Scaled(ones, ("metres", 2)),
        "mapping": Sorted(a=ones, b=1),
        "deque": deque([ones], 5),
        "default": defaultdict(list, a=[ones]),
        "result": ones.max(0),
        "output": BaseModelOutput(last_hidden_state=ones, attentions=(ones,)),
        "generated": GenerateDecoderOnlyOutput(sequences=ones),
        "encoding": BatchEncoding({"input_ids": ones, "words": [[1, 2]]}),
        "features": BatchFeature({"pixel_values": ones}),
    }
    for road in ("export", "channel", "queue"):
        assert carry(dev, peer, road, root) == spell(root)


def test_a_model_output_is_still_a_dict_and_needs_no_framework(dev):
    from transformers.modeling_outputs import BaseModelOutput

    sent = BaseModelOutput(last_hidden_state=None, attentions=(dev.empty(2, "int8"),))
    output = dev.import_(dev.export(sent))
    assert isinstance(output, dict) and list(output) == ["attentions"]
    assert output.attentions is output["attentions"] is output[0]
    assert output.last_hidden_state is None and output.attentions[0].shape == (2,)


def test_a_dataclass_is_not_initialised_twice_and_keeps_its_other_attributes(dev):
    sample = dev.import_(dev.export(Sample(None, 3)))
    assert vars(sample) == {"pixels": None, "scale": 6, "tags": [], "derived": 7}


def test_a_node_gets_its_own_children(dev):
    register_nodes()
    assert dev.import_(dev.export(Sorted(b=2, a=1))) == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    "flatten",
    [lambda d: ([d["kept"]], ["kept"]), lambda d: 1 / 0, lambda d: ([object(), 1], list(d))],
    ids=["drops an item", "raises", "gives what cannot be sent"],
)
def test_a_mapping_whose_node_would_not_keep_its_items_arrives_plain(dev, flatten):
    from torch.utils import _pytree

    cls = type(f"Odd{id(flatten)}", (dict,), {})
    _pytree.register_pytree_node(
        cls, flatten, lambda items, keys: cls(zip(keys, items, strict=True))
    )
    assert dev.import_(dev.export(cls(kept=1, other=2))) == {"kept": 1, "other": 2}


def with_warnings(dev, handle):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return repr(dev.import_(handle)), [str(each.message) for each in caught]


def loaded():
    return [name for name in ("torch", "transformers") if name in sys.modules]


def test_a_peer_without_the_class_gets_plain_values_and_imports_nothing(dev, peer):
    from transformers import BatchEncoding
    from transformers.modeling_outputs import BaseModelOutput

    register_nodes()
    before = peer.run(loaded)
    root = [BaseModelOutput(last_hidden_state=1), BatchEncoding({"a": 1}), Sorted(b=2, a=1)]
    text, said = peer.run(with_warnings, peer.dev, dev.export(root))
    assert (text, said) == (repr([OrderedDict(root[0]), {"a": 1}, {"b": 2, "a": 1}]), [])
    ours = make_dataclass("Ours", ["a"]), namedtuple("Two", "a b"), enum.Enum("Colour", "RED")
    first, second, third = map(xipc.register, ours)
    root = [first(1), second(1, 2), third.RED, Scaled(1, "m")]
    text, said = peer.run(with_warnings, peer.dev, dev.export(root))
    assert text == repr([{"a": 1}, (1, 2), "RED", [1]])
    assert len(said) == 4 and all("has not registered it" in line for line in said)
    assert peer.run(loaded) == before


@pytest.mark.parametrize(
    ("sent", "known", "why"),
    [
        (make_dataclass("A", ["a"]), make_dataclass("A", ["a", "b"]), "'b' was not sent"),
        (namedtuple("A", "a"), namedtuple("A", "b"), "its fields are"),
        (namedtuple("A", "a"), make_dataclass("A", ["a"]), "no namedtuple"),
        (enum.Enum("A", "a"), enum.Enum("A", "b"), "KeyError"),
    ],
)
def test_a_class_that_differs_is_named(dev, sent, known, why):
    handle = dev.export(xipc.register(sent, name="differs")(1))
    xipc.register(known, name="differs")
    with pytest.warns(UserWarning, match=f"'differs' arrives as .*{why}"):
        assert dev.import_(handle) in ({"a": 1}, (1,), "a")


@pytest.mark.parametrize("kind", ["dataclass", "enum", "namedtuple", "pytree", "defaultdict"])
def test_a_peers_name_is_never_imported_or_called(kind):
    assert "this" not in sys.modules
    for name in ("this.s", "builtins.print", "eval"):
        tag = tree.flatten((kind, name, None))[0]
        with warnings.catch_warnings(action="ignore"):
            assert tree.rebuild([2, ["1"], tag], []) in (("1",), "1")
    assert "this" not in sys.modules


@pytest.mark.parametrize("tag", [1, [2, []], [2, [1, 2, 3]]])
def test_a_damaged_tag_is_a_typed_error(tag):
    with pytest.raises(xipc.InvalidHandleError, match="damaged tree"):
        tree.rebuild([1, [], tag], [])


def test_a_class_that_was_refused_can_be_registered_afterwards(dev):
    late = make_dataclass("Late", ["a"])
    with pytest.raises(TypeError, match=r"at \['x'\].*xipc.register"):
        dev.export({"x": late(1)})
    assert dev.import_(dev.export({"x": xipc.register(late)(1)})) == {"x": late(1)}


def test_what_cannot_travel_is_refused_with_its_place(dev):
    with pytest.raises(TypeError, match=r"at \['pixels'\]"):
        dev.export(Sample(object(), 1))
    with pytest.raises(TypeError, match="key must be a plain value"):
        dev.export({Cell(1): 1})
    cycle = Sample(None, 1)
    cycle.pixels = cycle
    with pytest.raises(ValueError, match="cyclic: a Sample"):
        dev.export(cycle)
    for wrong in (dict, Sample(1, 1), 5):
        with pytest.raises(TypeError, match="only a dataclass, named tuple or enum"):
            xipc.register(wrong)


def test_a_factory_of_the_users_own_stays_behind(dev):
    assert type(dev.import_(dev.export(defaultdict(lambda: 1, a=2)))) is dict
