"""Nested containers as a skeleton of plain data, and a list of the leaves in it."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xipc.sharing.protocol.handle import Handle
from xipc.sharing.protocol.messages import malformed

MAX_DEPTH = 64
MAX_NODES = 1 << 22
"""Containers, keys, plain values and arrays, all counted."""
MAX_METADATA_BYTES = 250 << 20

_LEAF, _LIST, _TUPLE, _DICT, _ORDERED, _BIG_INT, _COMPLEX = range(7)
_PLAIN = frozenset({type(None), bool, float, str, bytes})
_INT64 = range(-(1 << 63), 1 << 63)
_FORMS: dict[type, int] = {}


def too_much_metadata() -> ValueError:
    return ValueError(
        f"the export's keys, layouts and plain values take more than {MAX_METADATA_BYTES >> 20} "
        "MiB; put bulk data in a Buffer"
    )


class _Container(NamedTuple):
    """One that has been encoded, and what it costs each time that it occurs."""

    node: object
    encoded: object
    nodes: int
    text: int
    height: int


class Flattened:
    """An object that occurs twice is one leaf."""

    def __init__(self, root: object) -> None:
        self.leaves: list[Any] = []
        self._indices: dict[int, int] = {}
        self._nodes, self._text, self._depth, self._deepest = 1, 0, 0, 0
        self._containers: dict[int, _Container | None] = {}  # None while it is being encoded
        self.skeleton = self._encode(root)
        self._charge(0, 0, 0)

    def _encode(self, node: Any) -> Any:
        cls = type(node)
        if cls is str or cls is bytes:
            self._text += len(node)
            return node
        if cls in _PLAIN:
            return node
        if cls is int:
            return node if node in _INT64 else (_BIG_INT, hex(node))
        form = _FORMS.get(cls)
        if form is None:
            form = _FORMS[cls] = _form_of(cls)
        if form == _LEAF:
            if cls is Handle:
                return str(node)
            index = self._indices.setdefault(id(node), len(self.leaves))
            if index == len(self.leaves):
                self.leaves.append(node)
            return _LEAF, index
        if form == _COMPLEX:
            return _COMPLEX, node.real, node.imag
        if id(node) not in self._containers:
            return self._encode_container(node, form)
        # Charged without a second walk, or a list doubled sixty times would take for ever.
        known = self._containers[id(node)]
        if known is None:
            raise ValueError(f"the tree is cyclic: a {cls.__name__} contains itself")
        self._charge(known.nodes, known.text, known.height)
        return known.encoded

    def _encode_container(self, node: Any, form: int) -> Any:
        nodes, text, deepest = self._nodes, self._text, self._deepest
        self._containers[id(node)], self._deepest = None, 0
        self._charge(len(node) * (1 if form in (_LIST, _TUPLE) else 2), 0, 1)
        self._depth += 1
        encode = self._encode
        encoded: list[Any] = [form, [encode(child) for child in node]]
        if form in (_DICT, _ORDERED):
            for key, encoded_key in zip(node, encoded[1], strict=True):
                if type(key) is not str and _has_leaf(encoded_key):
                    raise TypeError(f"a key must be a plain value or a tuple of them, not {key!r}")
            encoded.append([encode(child) for child in node.values()])
        if form == _ORDERED:  # a state_dict's versions, which load_state_dict reads
            encoded.append(encode(getattr(node, "_metadata", None)))
        self._depth -= 1
        cost = self._nodes - nodes, self._text - text, self._deepest - self._depth
        self._containers[id(node)] = _Container(node, encoded, *cost)
        self._deepest = max(deepest, self._deepest)
        return encoded

    def _charge(self, nodes: int, text: int, height: int) -> None:
        self._nodes += nodes
        self._text += text
        self._deepest = max(self._deepest, self._depth + height)
        if self._deepest > MAX_DEPTH:
            raise ValueError(f"the tree is more than {MAX_DEPTH} containers deep")
        if self._nodes > MAX_NODES:
            raise ValueError(f"the tree has more than {MAX_NODES} keys and values")
        if self._text > MAX_METADATA_BYTES:
            raise too_much_metadata()


def _has_leaf(key: Any) -> bool:
    if type(key) is list:
        return any(map(_has_leaf, key[1]))
    return type(key) is tuple and key[0] == _LEAF


def _form_of(cls: type) -> int:
    for base, form in ((OrderedDict, _ORDERED), (Mapping, _DICT), (list, _LIST), (tuple, _TUPLE)):
        if issubclass(cls, base):
            return form
    return _COMPLEX if cls is complex else _LEAF


def _search(node: Any, wanted: list[int]) -> str | None:
    if type(node) in (list, tuple) and len(node) == 2 and list(node) == wanted:
        return ""
    if type(node) is list and node[0] in (_LIST, _TUPLE, _DICT, _ORDERED):
        keyed = node[0] in (_DICT, _ORDERED)
        for index, child in enumerate(node[2] if keyed else node[1]):
            if (rest := _search(child, wanted)) is not None:
                return f"[{_decode(node[1][index], (), 0) if keyed else index!r}]{rest}"
    return None


def blame(error: Exception, doing: str, skeleton: Any, leaf: int) -> Exception:
    """The same kind of error, saying where in the tree its leaf is."""
    path = _search(skeleton, [_LEAF, leaf])
    cls = next((c for c in (TypeError, ValueError) if isinstance(error, c)), type(error))
    return cls(f"cannot {doing} the value{f' at {path}' if path else ''}: {error}")


def rebuild(skeleton: Any, leaves: Sequence[object]) -> Any:
    """The skeleton comes from a peer, unchecked."""
    try:
        return _decode(skeleton, leaves, 0)
    except (TypeError, ValueError, LookupError) as error:
        raise malformed(f"a damaged tree ({type(error).__name__})") from None


def _decode(node: Any, leaves: Sequence[object], depth: int) -> Any:
    if type(node) is not list and type(node) is not tuple:
        if type(node) is not int and type(node) not in _PLAIN:
            raise TypeError(type(node))
        return node
    form = node[0]
    if form == _LEAF:
        return leaves[node[1]]
    if form == _BIG_INT:
        return int(node[1], 16)
    if form == _COMPLEX:
        return complex(node[1], node[2])
    if depth >= MAX_DEPTH:
        raise ValueError(depth)
    first = [_decode(child, leaves, depth + 1) for child in node[1]]
    if form in (_LIST, _TUPLE):
        return first if form == _LIST else tuple(first)
    items = zip(first, [_decode(child, leaves, depth + 1) for child in node[2]], strict=True)
    mapping: Any = {_DICT: dict, _ORDERED: OrderedDict}[form](items)
    if form == _ORDERED and node[3] is not None:
        mapping._metadata = _decode(node[3], leaves, depth + 1)
    return mapping
