"""How C reads the arrays that it copies into a message. See _native/arrays/message_memory.h."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from xipc._native import ext
from xipc.memory import dlpack, frameworks
from xipc.memory.array import Array
from xipc.memory.dlpack import Described
from xipc.memory.frameworks.torch import Torch
from xipc.memory.storage import CPU
from xipc.memory.window import layout_in, place_of, storage_of
from xipc.runtime.context import Context
from xipc.runtime.hints import AnyArray
from xipc.runtime.lifetime import StreamRef


class Source(NamedTuple):
    """How to read arrays of one class, for a copy on their framework's current stream."""

    framework: str | None
    reader: ext.Exchange | Callable[[AnyArray], Described | None]
    prepare: Callable[[list[AnyArray]], object] | None = None
    """It is first given all of the message's arrays."""
    may_move: bool = False
    """Their keepers may get other memory, so they are read again after any wait."""
    foreign: bool = True
    """Their keepers are held until the copy has run. xipc's own memory sees to that itself."""


def source_of(cls: type, context: Context) -> Source | None:
    """None if its instances need more than a copy, such as a warning."""
    if cls is Array:
        return Source(None, partial(_own, StreamRef(context)), foreign=False)
    if (framework := frameworks.owning(cls)) is None:
        speaks = hasattr(cls, "__dlpack_device__")
        return Source(None, partial(_anyones, context)) if speaks else None
    if cls not in framework.plain:
        return None
    reader = framework.exchange or partial(framework.describe, home=context)
    if not isinstance(framework, Torch):
        return Source(framework.name, reader)
    finish = partial(framework.finish_pinned, context=context)
    return Source(framework.name, reader, finish if context.dlpack_device == CPU else None, True)


def _own(stream: StreamRef, array: Array) -> Described | None:
    storage = storage_of(array)
    if storage.context is not stream.context or not storage.is_ready_for(stream):
        return None
    storage.track(stream)
    return place_of(array)[1], array.__dlpack_device__(), layout_in(array), storage, False


def _anyones(context: Context, array: AnyArray) -> Described | None:
    """A stream's number means nothing to the producer of an array on another device."""
    if dlpack.device_of(array) != context.dlpack_device:
        return None
    context.admit(type(array).__module__)
    return dlpack.describe(array, context.conventions.dlpack_stream(0))
