"""Moving the few arrays that outlive a snapshot's block into memory of their own.

A loop's variable would otherwise keep a whole model. An array is moved only if every reference to
it is one of the caller's variables, or is in a plain container that one of those holds. Any other
could be an alias that has its address, or another thread that is computing on it.
"""

import contextlib
import gc
import sys
import traceback
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from inspect import CO_OPTIMIZED
from itertools import islice
from pathlib import Path
from typing import Any

from xipc._native import ext
from xipc.backend.errors import XipcError
from xipc.memory import private
from xipc.memory.array import Array, array_in
from xipc.memory.frameworks import Framework
from xipc.memory.held import Held
from xipc.memory.storage import Storage
from xipc.memory.views import Reader
from xipc.memory.window import layout_in, offset_of, storage_of
from xipc.runtime.deadline import Deadline
from xipc.runtime.hints import AnyArray
from xipc.runtime.interrupts import despite_ctrl_c
from xipc.sync.stream import spare_stream
from xipc.weights.link import Mapped

_CONTAINERS = frozenset({list, tuple, dict, deque})
_OURS = f"{Path(__file__).parent}/", contextlib.__file__
_NEAREST, _DEEPEST, _MOST_LOOKED_AT = 3, 3, 100_000
_COPY_TIME = 1.0
_OBSTACLES = XipcError, AttributeError, RuntimeError, TypeError, ValueError
"""No memory, a busy device, or a framework that refuses. The arrays then keep their snapshot."""


def move(arrays: list[AnyArray], lent: Mapped, maker: Framework | None) -> None:
    """Move all that the user still has, or none. `arrays` is xipc's only reference to them."""
    exchange = _EXCHANGES.get(maker.name if maker else None)
    counts = _references(arrays)
    kept = [n for n, count in enumerate(counts) if count]
    sizes = {lent.offsets[n]: lent.layouts[n].nbytes for n in kept}
    if not (exchange and kept) or 2 * sum(sizes.values()) > lent.nbytes:
        return
    if not _only_variables({id(arrays[n]): counts[n] for n in kept}):
        return
    with contextlib.suppress(*_OBSTACLES):
        if _is_an_unfinished_copy(lent.storage):
            return  # it keeps nothing of the publisher's, and is not worth a wait
        if not all(_is_as_made(arrays[n], lent, n) for n in kept):
            return
        copies = _copies(lent, kept, on_the_cpu=exchange is _exchange_ndarray)
        old = [exchange(arrays[n], copy, maker) for n, copy in zip(kept, copies, strict=True)]
        later = _references(arrays)
        for n, memory in zip(kept, old, strict=True):
            if later[n] > counts[n]:  # another thread has taken it up meanwhile
                weakref.finalize(arrays[n], list.clear, [memory]).atexit = False


def _references(arrays: list[AnyArray]) -> list[int]:
    """How many each has, apart from the list's."""
    (alone,) = map(sys.getrefcount, [object()])
    return [count - alone for count in map(sys.getrefcount, arrays)]


def _only_variables(counts: dict[int, int]) -> bool:
    """Whether the caller's variables account for these many references to objects of these ids."""
    found, level, seen, room = Counter[int](), _variables(), set[int](), _MOST_LOOKED_AT
    for _ in range(_DEEPEST):
        found.update(filter(counts.__contains__, map(id, level)))
        if found == counts:
            return True
        containers = []
        for each in level:
            if type(each) in _CONTAINERS and id(each) not in seen and len(each) <= room:
                seen.add(id(each))
                containers.append(each)
                room -= len(each)
        level = gc.get_referents(*containers)
    return False


def _variables() -> list[Any]:
    """Those of the function that has the `with`, and of its nearest callers."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    theirs = (frame for frame in stack if not frame.f_code.co_filename.startswith(_OURS))
    values, namespaces = list[object](), dict[int, dict[str, object]]()
    for frame in islice(theirs, _NEAREST):
        namespaces[id(frame.f_globals)] = frame.f_globals
        if frame.f_code.co_flags & CO_OPTIMIZED:
            values += list(frame.f_locals.values())
            ext.drop_snapshot(frame)
    for names in namespaces.values():
        values += list(names.values())
    return values


def _is_an_unfinished_copy(storage: Storage) -> bool:
    return storage.lease is None and not all(each.idle() for each in storage.streams().values())


def _is_as_made(array: AnyArray, lent: Mapped, number: int) -> bool:
    if getattr(array, "requires_grad", False):
        return False
    storage, layout = lent.storage, lent.layouts[number]
    view = Reader(storage.context).read(array)
    starts = storage.ptr, storage.host_ptr
    return view.layout == layout and (
        view.ptr - lent.offsets[number] in starts or not layout.nbytes
    )


def _copies(lent: Mapped, kept: Sequence[int], on_the_cpu: bool) -> list[Array]:
    """They are finished, so that any stream may read them, as any could the snapshot."""
    source = lent.storage
    if on_the_cpu:
        return [Array(source, lent.offsets[n], lent.layouts[n]) for n in kept]
    users, stream, copies = source.streams().values(), spare_stream(source.context), []
    source.track(stream)
    for n in kept:
        layout = lent.layouts[n]
        holding = private.copy_of(source.ptr + lent.offsets[n], layout.nbytes, stream)
        held = Held(holding)
        held.readonly = True
        for user in users:
            held.track(user)
        copies.append(Array(held, holding.offset, layout))
    stream.synchronize(Deadline(_COPY_TIME))
    return copies


# Each gives `array` the values of `source` in other memory, and returns what holds the old.


def _exchange_array(array: Array, source: Array, maker: None) -> object:
    old = storage_of(array)
    place = storage_of(source), offset_of(source), layout_in(source)
    despite_ctrl_c(partial(Array.__init__, array, *place))
    return old


def _exchange_tensor(array: AnyArray, source: Array, maker: Framework) -> object:
    """Not `set_`: a DLPack consumer may share the tensor's C++ half, which must keep its memory."""
    other = array_in(storage_of(source), offset_of(source), layout_in(source), maker)
    maker.module._C._swap_tensor_impl(array, other)  # noqa: SLF001
    return other


def _exchange_ndarray(array: AnyArray, source: Array, maker: Framework) -> object:
    """NumPy takes no memory of ours in place of an array's, so it makes the copy."""
    array.__setstate__((array.shape, array.dtype, False, array.tobytes()))
    array.flags.writeable = False
    return source


_EXCHANGES: dict[str | None, Callable[[AnyArray, Array, Any], object]] = {
    None: _exchange_array,
    "torch": _exchange_tensor,
    "numpy": _exchange_ndarray,
}
