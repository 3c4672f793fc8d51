"""A PyTorch module's weights: finding them, and giving them to one built on the meta device."""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from xipc.memory import frameworks
from xipc.memory.array import Array
from xipc.memory.frameworks.base import attributes_of, warn
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.wording import some_of

_NAMED = 10  # in a warning


class _Place(NamedTuple):
    """Where a module keeps a parameter or a buffer."""

    path: str
    owner: Foreign
    attribute: str
    saved: bool
    """Whether a checkpoint has it."""


def is_module(module: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(module, torch.nn.Module)


def state_of(module: Foreign, in_place: bool) -> dict[str, AnyArray]:
    """The tensors of its `state_dict`. If `in_place`, writing to them must change the module."""
    torch = sys.modules["torch"]
    state = {k: v for k, v in module.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    plain = {k: v for k, v in state.items() if in_place and not isinstance(v, torch.nn.Parameter)}
    buffers = set(map(id, module.buffers())) if plain else set()
    if doubtful := [key for key, value in plain.items() if id(value) not in buffers]:
        own = {id(tensor.untyped_storage()) for tensor in (*module.buffers(), *module.parameters())}
        for key in doubtful:
            if id(state[key].untyped_storage()) not in own:
                raise ValueError(
                    f"cannot receive into {key!r}: the module's state_dict makes a copy of it. "
                    "Pass a mapping of the module's own tensors."
                )
    return state


def check_module(module: object) -> None:
    if not is_module(module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")


def assign(module: Foreign, weights: object, strict: bool) -> None:
    """Give `module` the tensors of `weights`, with no copy. If it raises, nothing has changed."""
    torch = sys.modules["torch"]
    if not isinstance(weights, Mapping):
        raise ValueError(f"the export is a {type(weights).__name__}, not a dict of tensors")
    if any(isinstance(value, Array) for value in weights.values()):
        raise TypeError('the weights are xipc Arrays; import them with framework="torch"')
    weights = {key: value for key, value in weights.items() if isinstance(value, torch.Tensor)}
    framework = frameworks.torch()
    assert framework is not None
    served, own, missing, unused = [], [], [], dict.fromkeys(weights)
    for tensor, places in _tensors(module):
        keys = _keys_for(module, weights, places)
        if keys and framework.wraps_others(tensor):
            raise ValueError(
                f"{places[0].path!r} is a {type(tensor).__name__}, which wraps other tensors, so "
                "it cannot take the export's memory; attach before you shard or quantize"
            )
        if keys:
            served.append((tensor, places, _weight_among(keys, weights, tensor)))
            for key in keys:
                unused.pop(key, None)
        elif (strict or tensor.is_meta) and any(place.saved for place in places):
            missing.append(places[0].path)
        else:
            own.append((tensor, places))
    if missing or not served:
        raise ValueError(
            f"the export lacks {len(missing) or 'all'} of the module's tensors, such as "
            f"{missing[:3]}; its own keys start with {list(weights)[:3]}. If they are named "
            "differently, import the dict, rename its keys and attach that; or export the "
            "state_dict of a model that its own library has loaded."
        )
    if initial := [places[0].path for _, places in own if any(place.saved for place in places)]:
        warn(
            f"the export lacks {len(initial)} of the module's tensors, which keep their present "
            f"values: {some_of(initial, _NAMED)}. Of its own keys, these match nothing: "
            f"{some_of(unused, _NAMED) if unused else 'none'}."
        )
    device, like = served[0][2].device, framework.like
    with torch.inference_mode(False), torch.no_grad():
        changes = [(places, like(tensor, weight, False)) for tensor, places, weight in served]
        for tensor, places in own:
            value = _rebuild(module, places[0]) if tensor.is_meta else tensor.detach()
            changes.append((places, like(tensor, value.to(device), tensor.requires_grad)))
    for places, value in changes:
        for _, owner, attribute, _ in places:
            setattr(owner, attribute, value)
    module.eval()  # in training mode, batch norm would write to its read-only statistics


def _tensors(module: Foreign) -> Iterator[tuple[AnyArray, list[_Place]]]:
    """Each distinct tensor, with all its places: tied weights have several."""
    found: dict[int, tuple[AnyArray, list[_Place]]] = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                saved = attribute not in owner._non_persistent_buffers_set
                place = _Place(f"{prefix}.{attribute}".lstrip("."), owner, attribute, saved)
                found.setdefault(id(tensor), (tensor, []))[1].append(place)
                _check_attributes(place.path, attributes_of(tensor))
        _check_attributes(prefix, vars(owner))
    return iter(found.values())


def _check_attributes(path: str, attributes: Mapping[str, object]) -> None:
    for attribute, value in attributes.items():
        if isinstance(value, sys.modules["torch"].Tensor) and value.is_meta:
            raise _no_value(f"{path}.{attribute}".lstrip("."))


def _keys_for(module: Foreign, weights: dict[str, AnyArray], places: list[_Place]) -> list[str]:
    # A transformers checkpoint may be of the base model alone, or of that under a head.
    base, found = f"{getattr(module, 'base_model_prefix', '')}.", []
    for path in (place.path for place in places if place.saved):
        found += [key for key in (path, path.removeprefix(base), base + path) if key in weights][:1]
    return found


def _weight_among(keys: list[str], weights: dict[str, AnyArray], tensor: AnyArray) -> AnyArray:
    (key, weight), *others = ((key, weights[key]) for key in keys)
    if weight.shape != tensor.shape:
        raise ValueError(
            f"{key!r} has the shape {list(weight.shape)} in the export, and "
            f"{list(tensor.shape)} in the module"
        )
    for other_key, other in others:
        if not (other.is_set_to(weight) or weight.equal(other)):
            raise ValueError(
                f"the module ties {key!r} to {other_key!r}, which differ in the export"
            )
    return weight


def _rebuild(module: Foreign, place: _Place) -> AnyArray:
    """Recompute a buffer that no checkpoint has, by running the module's initialiser.

    It runs twice, on zeros and on ones. Equal results show that it really fills the buffer.
    """
    one, other = (_initialised(module, place, fill) for fill in (0, 1))
    if one.is_meta or not one.equal(other):
        raise _no_value(place.path)
    return one


def _initialised(module: Foreign, place: _Place, fill: int) -> AnyArray:
    torch, steps = sys.modules["torch"], place.path.split(".")[:-1]
    scratch = copy.deepcopy(place.owner).to("meta")
    blank = torch.full_like(getattr(scratch, place.attribute), fill, device="cpu")
    setattr(scratch, place.attribute, blank)
    ancestors = [module.get_submodule(".".join(steps[:end])) for end in range(len(steps), -1, -1)]
    model = next((ancestor for ancestor in ancestors if hasattr(ancestor, "_init_weights")), None)
    with torch.device("cpu"):
        if model is not None:  # the convention of transformers
            model._init_weights(scratch)
        if hasattr(scratch, "reset_parameters"):  # PyTorch's convention
            scratch.reset_parameters()
    return getattr(scratch, place.attribute)


def _no_value(path: str) -> ValueError:
    return ValueError(
        f"{path!r} is on the meta device, and no checkpoint has it. Create it with device='cpu', "
        "or make it a buffer that its module's reset_parameters() fills."
    )
