"""Untyped bytes on a device."""

import ctypes
from collections.abc import Iterable
from typing import Any

from xipc.memory.array import Array
from xipc.memory.duplicate import copy_now
from xipc.memory.layout import parse_layout
from xipc.memory.storage import Storage
from xipc.memory.window import Window, storage_of
from xipc.runtime.arguments import integer
from xipc.runtime.block import addresses
from xipc.runtime.context import Context, host
from xipc.runtime.lifetime import StreamRef
from xipc.sync.stream import stream_of


class Buffer(Window):
    """Untyped bytes, from `Device.alloc` or an import. `buf[a:b]` is a Buffer over some of them."""

    __slots__ = ("_nbytes", "_whole")

    def __init__(
        self, storage: Storage, offset: int, nbytes: int, parent: Window | None = None
    ) -> None:
        super().__init__(storage, offset, parent)
        self._nbytes = nbytes
        self._whole = parent is None and storage.lease is None

    def __repr__(self) -> str:
        return f"<xipc.Buffer of {self._nbytes} bytes, {self._whereabouts()}>"

    def __getitem__(self, part: slice) -> "Buffer":
        """A view of some of the bytes. It stays valid when this buffer is closed."""
        if not isinstance(part, slice):
            raise TypeError("a Buffer can only be sliced, as in buf[a:b]; read() gives its bytes")
        start, stop, step = part.indices(self._nbytes)
        if step != 1:
            raise ValueError(f"a Buffer is contiguous, so a slice's step must be 1, not {step}")
        return Buffer(storage_of(self), start, max(0, stop - start), self)

    @property
    def nbytes(self) -> int:
        """Its length."""
        return self._nbytes

    def view(
        self, shape: Any, dtype: Any, offset: int = 0, strides: Iterable[int] | None = None
    ) -> Array:
        """Make an array over these bytes.

        Args:
            shape: An int, or a tuple of them.
            dtype: A name such as `"bfloat16"`, or a framework's dtype.
            offset: Where its first element is, in bytes.
            strides: In bytes, as in NumPy. By default it is contiguous.

        Raises:
            ValueError: It would reach outside the buffer, or is not aligned for its type.

        Examples:
            >>> dev.alloc(64).view((2, 4), "float32", offset=32).strides
            (16, 4)
        """
        storage = storage_of(self)
        layout, offset = parse_layout(shape, dtype, strides), integer("offset", offset)
        self._check_range(offset + layout.low, layout.high - layout.low)
        alignment = max(1, layout.dtype[1] // 8)
        if (self._ptr + offset) % alignment:
            raise ValueError(
                f"{dtype} must be aligned to {alignment} bytes, and byte "
                f"{self._offset + offset} of the allocation is not"
            )
        return Array(storage, offset, layout, self)

    def write(self, data: Any, offset: int = 0, stream: object = None) -> None:
        """Copy bytes in from the host, and wait until that is done.

        Args:
            data: Anything bytes-like.
            offset: Where to put them.
            stream: The copy comes after the work on this stream.

        Raises:
            ValueError: They do not fit, or the buffer is read-only.

        Examples:
            >>> (buffer := dev.alloc(4)).write(b"xipc")
            >>> buffer.read()
            b'xipc'
        """
        storage = storage_of(self)
        if storage.readonly:
            raise ValueError("cannot write: this Buffer was exported read-only")
        source, offset = memoryview(data), integer("offset", offset)
        self._check_range(offset, source.nbytes)
        if not source.nbytes:
            return
        if source.readonly or not source.c_contiguous:
            text = ctypes.c_char_p(data if type(data) is bytes else source.tobytes())
            address = ctypes.cast(text, ctypes.c_void_p).value or 0
        else:
            held = ctypes.c_char.from_buffer(source)
            address = ctypes.addressof(held)
        self._transfer(storage, stream, offset, address, source.nbytes, inward=True)

    def read(self, offset: int = 0, nbytes: int | None = None, stream: object = None) -> bytes:
        """Copy bytes out to the host.

        Args:
            offset: Where to start.
            nbytes: How many. By default, the rest.
            stream: The copy comes after the work on this stream.

        Raises:
            ValueError: They lie outside the buffer.

        Examples:
            >>> (buffer := dev.alloc(4)).write(b"xipc")
            >>> buffer.read(1, 2)
            b'ip'
        """
        storage = storage_of(self)
        offset = integer("offset", offset)
        nbytes = max(0, self._nbytes - offset) if nbytes is None else integer("nbytes", nbytes)
        self._check_range(offset, nbytes)
        out = bytearray(nbytes)
        if nbytes:
            address = ctypes.addressof(ctypes.c_char.from_buffer(out))
            self._transfer(storage, stream, offset, address, nbytes, inward=False)
        return bytes(out)

    def grow(self, nbytes: int) -> None:
        """Make it longer, with no copy. Earlier views and imports stay valid at their old size.

        Args:
            nbytes: Its new length. `ptr` moves only if this is past `max_nbytes`.

        Raises:
            ValueError: It would shrink, is a slice or an import, or is of a kind that cannot grow.

        Examples:
            >>> (buffer := dev.alloc(8, "virtual", max_nbytes=1 << 30)).grow(1 << 22)
            >>> buffer.nbytes
            4194304
        """
        storage = storage_of(self)
        nbytes, block = integer("nbytes", nbytes), storage.block
        if block is None or not self._whole:
            raise ValueError("only the Buffer that alloc returned can grow, not a slice or import")
        if not block.kind.growable:
            raise ValueError(f'{block.kind.name!r} memory cannot grow; allocate kind="virtual"')
        with addresses().changing:
            if nbytes < self._nbytes:
                raise ValueError(f"a Buffer cannot shrink, from {self._nbytes} bytes to {nbytes}")
            block.grow(nbytes)
            self._ptr, self._host_ptr, self._nbytes = storage.ptr, storage.host_ptr, nbytes

    def _check_range(self, offset: int, nbytes: int) -> None:
        if offset < 0 or offset + nbytes > self._nbytes:
            raise ValueError(
                f"bytes {offset} to {offset + nbytes} are outside this Buffer of {self._nbytes}"
            )

    def _transfer(
        self, storage: Storage, stream: object, offset: int, address: int, nbytes: int, inward: bool
    ) -> None:
        ref = stream_of(storage.context, stream)
        storage.lifetime.wait()
        here = (self._ptr if self._host_ptr is None else self._host_ptr) + offset
        dst, src = (here, address) if inward else (address, here)
        if self._host_ptr is None:
            copy_now(ref, dst, src, nbytes)
        else:
            ref.synchronize()
            ctypes.memmove(dst, src, nbytes)


def new_buffer(context: Context, kind: str, nbytes: int) -> Buffer:
    return Buffer(Storage.allocate(StreamRef(context), context.kind(kind), nbytes), 0, nbytes)


def host_buffer(nbytes: int) -> Buffer:
    return new_buffer(host(), "device", nbytes)
