"""A contiguous copy of an array, for a DLPack consumer that asks for one."""

import ctypes

from xipc._native import ext
from xipc.memory import casts
from xipc.memory.layout import Layout, aligned
from xipc.memory.storage import Storage
from xipc.runtime.lifetime import StreamRef


def on_the_host(storage: Storage, ptr: int, layout: Layout) -> tuple[object, int]:
    """Copy the array to the host. Returns the copy's keeper and address.

    `ptr` is the array's host address if it has one, and else its device address.
    """
    if layout.bits % 8 and not layout.contiguous:
        raise BufferError("an array of elements narrower than a byte must be contiguous")
    copy = (ctypes.c_char * (layout.nbytes + aligned(1)))()
    target, span = aligned(ctypes.addressof(copy)), layout.high - layout.low
    if not layout.nbytes:
        return copy, target
    storage.hand_to(None)
    if storage.host_ptr is None:
        staged = (ctypes.c_char * (0 if layout.contiguous else span))()
        landing = ctypes.addressof(staged) if len(staged) else target
        for stream in storage.streams().values():
            stream.synchronize()
        copy_now(StreamRef(storage.context), landing, ptr + layout.low, span)
        ptr = landing - layout.low
    if not layout.contiguous:
        ext.copy_on_cpu(
            target, ptr, layout.nbytes, casts.walk_between(casts.packed(layout, None), layout)
        )
    elif ptr != target:
        ctypes.memmove(target, ptr, layout.nbytes)
    return copy, target


def on_the_device(storage: Storage, ptr: int, layout: Layout, stream: StreamRef) -> Storage:
    """Copy the array on its device, in `stream`'s order. A strided one goes through the host."""
    context = storage.context
    copy = Storage.allocate(stream, context.kind("auto"), layout.nbytes)
    if not layout.contiguous:
        _held, gathered = on_the_host(storage, ptr, layout)
        copy_now(stream, copy.ptr, gathered, layout.nbytes)
    elif layout.nbytes:
        storage.hand_to(stream)
        context.driver.copy(copy.ptr, ptr, layout.nbytes, stream.handle)
    return copy


def copy_now(stream: StreamRef, dst: int, src: int, nbytes: int) -> None:
    stream.synchronize()  # here Ctrl-C works, and in a driver's copy to the host it does not
    stream.context.driver.copy(dst, src, nbytes, stream.handle)
    stream.synchronize()
