"""Many copies in one kernel launch. `batch_copy.cu` describes the table that it is given."""

import array
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.resources import files

from cuda.bindings import driver as cu

from xipc.backend import Batch, NativeCall, Piece
from xipc_cuda.calls import Gpu, address_of

_TILE, _THREADS = 64 * 1024, 256
_TABLE_WORDS = 4000  # it goes as the kernel's argument, which may have 32,764 bytes
_WORD = (1 << 64) - 1
_Table = tuple["array.array[int]", int]  # the words, and how many tiles they describe


class BatchCopy:
    def __init__(self, gpu: Gpu) -> None:
        """Raises `DriverError` if the GPU or its driver is too old for the kernel."""
        self._gpu = gpu
        ptx = files(__package__).joinpath("batch_copy.ptx").read_bytes()
        module = gpu.call("load the copy kernel", cu.cuModuleLoadData, ptx + b"\0")
        self._kernel = gpu.call(
            "find the copy kernel", cu.cuModuleGetFunction, module, b"batch_copy"
        )
        few = gpu.call("find the copy kernel", cu.cuModuleGetFunction, module, b"few_copies")
        shape = "value", 1, 1, _THREADS, 1, 1
        self.launch_few = NativeCall(
            address_of("cuLaunchKernel"), (int(few), *shape, 0, "stream", "ptr", 0)
        )

    def prepare(self, pieces: Sequence[Piece]) -> Batch:
        return partial(self._enqueue, list(_tables(pieces)))

    def _enqueue(self, tables: list[_Table], dst_shift: int, src_shift: int, stream: int) -> None:
        for words, tiles in tables:
            words = words[:]
            for first, shift in ((1, dst_shift), (2, src_shift)):
                if shift:
                    column = slice(first, 4 * words[0] + 1, 4)
                    words[column] = array.array("Q", [ptr + shift for ptr in words[column]])
            arguments = array.array("Q", [words.buffer_info()[0]])
            shape = tiles, 1, 1, _THREADS, 1, 1
            self._gpu.call(
                "launch the copy kernel",
                cu.cuLaunchKernel,
                *(self._kernel, *shape, 0, stream, arguments.buffer_info()[0], 0),
            )


def _tables(pieces: Sequence[Piece]) -> Iterator[_Table]:
    words, tiles, back = [0], 0, [0]  # strides fill the table from its end
    for dst, src, nbytes, strided in pieces:
        needed = 4 if strided is None else 8 + 2 * len(strided.shape)
        if len(words) + len(back) + needed > _TABLE_WORDS:
            yield _table(words, back), tiles
            words, tiles, back = [0], 0, [0]
        tiles += -(-nbytes // _TILE)
        where = 0
        if strided is not None:
            own = [strided.on_source, strided.itemsize, strided.first, len(strided.shape)]
            for size, stride in zip(strided.shape[::-1], strided.strides[::-1], strict=True):
                own += size, stride & _WORD
            back[:0] = own
            where = _TABLE_WORDS - len(back)
        words += dst, src, nbytes, tiles | where << 32
    yield _table(words, back), tiles


def _table(words: list[int], back: list[int]) -> "array.array[int]":
    words[0] = len(words) // 4
    table = array.array("Q", words)
    table.frombytes(bytes(8 * (_TABLE_WORDS - len(words) - len(back))))
    table.extend(back)
    return table
