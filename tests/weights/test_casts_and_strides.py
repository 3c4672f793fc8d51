"""Copies that cast and stride, by the kernel and by the CPU, against PyTorch and NumPy."""

import hashlib
import itertools
import math
import random

import numpy as np
import pytest

import standins
from xipc.contract.peer import Peer
from xipc.contract.probes import filled
from xipc.memory.views import Reader
from xipc.runtime.deadline import FOREVER
from xipc.transfer.copies import Packer, Run

FLOATS = {"float32": 4, "bfloat16": 2, "float16": 2}


def set_abilities(dev, engine):
    driver = dev._context.driver
    if engine == "no batch_move":
        driver.batch_moves, driver.batch_move = False, None
    if engine == "no kernel":
        driver.load_batch_copy = lambda: False
    assert Packer(dev._context)._batches == (engine == "the kernel")


ON_A_GPU = ["the kernel", "no batch_move", "no kernel"]
MOVERS = [*(pytest.param(name, marks=pytest.mark.long_only) for name in ON_A_GPU), "host"]


@pytest.fixture(scope="module", params=MOVERS)
def mover(request):
    peer = Peer("host") if request.param == "host" else Peer("cuda", standins.cuda())
    peer.run(set_abilities, peer.dev, request.param)
    yield peer
    peer.close()


def move(dev, cases):
    """Each case is the bytes and the view of each side, and which elements to copy."""
    runs, landings, reader = [], [], Reader(dev._context)
    for (before, *to), (data, *of), first, count in cases:
        landings.append(filled(dev, before))
        dst, src = reader.read(landings[-1].view(*to)), reader.read(filled(dev, data).view(*of))
        size = src.layout.bits // 8
        runs.append((Run(dst, src.ptr, src.layout, first * size, count * size), src))
    Packer(dev._context).prepare([run for run, _ in runs], False).enqueue(dst.stream, 0, FOREVER)
    return [landing.read() for landing in landings]


def test_the_shipped_ptx_was_made_from_the_present_source():
    """The stand-in driver runs the source, so it would not notice."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in standins.KERNEL)).hexdigest()
    assert digest in (standins.KERNEL[0].parents[2] / "xipc_cuda/packing.ptx").read_text()


def as_tensor(data, dtype):
    import torch

    return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype))


def awkward_bits(dtype):
    """Every 16-bit value; and for float32, each of those with low halves near a tie of either."""
    high = np.arange(1 << 16, dtype="u4")
    if FLOATS[dtype] == 2:
        return high.astype("u2").tobytes()
    lows = [
        0,
        1,
        0xFFF,
        0x1000,
        0x1001,
        0x2000,
        0x3000,
        0x4000,
        0x7FFF,
        0x8000,
        0x8001,
        0xEFFF,
        0xF000,
    ]
    noise = np.random.default_rng(0).integers(1 << 16, size=1 << 16, dtype="u4")
    return np.concatenate([high << 16 | low for low in (*lows, noise)]).astype("u4").tobytes()


@pytest.mark.parametrize(("of", "to"), list(itertools.permutations(FLOATS, 2)))
def test_a_cast_equals_pytorchs_bit_for_bit(mover, of, to):
    import torch

    data = awkward_bits(of)
    total = len(data) // FLOATS[of]
    cases = [
        ((bytes(n * FLOATS[to]), n, to), (data, n, of), 0, n) for n in (total, (1 << 16) - 1)
    ]  # the second is not cut into vectors
    expected = as_tensor(data, of).to(getattr(torch, to))
    for landed in mover.run(move, mover.dev, cases):
        got = as_tensor(landed, to)
        wanted, bits = expected[: len(got)], torch.int32 if to == "float32" else torch.int16
        assert got.isnan().equal(wanted.isnan())
        assert got.view(bits)[~got.isnan()].equal(wanted.view(bits)[~got.isnan()])


def any_view(chance, shape, dtype):
    """The bytes, and a view of them that may be sliced, stepped, reversed and transposed."""
    order = list(range(len(shape)))
    if chance.random() < 0.3:
        chance.shuffle(order)
    steps = [chance.choice([1, 1, 1, 1, 2, -1]) for _ in shape]
    margins = [chance.choice([0, 0, 0, 1, 8]) for _ in shape]
    outer = [shape[d] * abs(steps[d]) + margins[d] for d in order]
    whole = np.array(chance.choices(range(200), k=math.prod(outer)), dtype).reshape(outer)
    cuts = [slice(margins[d], None) for d in order], [slice(None, None, steps[d]) for d in order]
    view = whole[(*cuts[0], ...)][(*cuts[1], ...)].transpose(np.argsort(order))
    offset = view.ctypes.data - whole.ctypes.data
    return whole, view, (whole.tobytes(), shape, dtype, offset, view.strides)


@pytest.mark.asan
def test_any_run_between_any_two_views_is_what_numpy_makes_of_it(mover, pytestconfig):
    chance, cases, expected = random.Random(0), [], []
    for _ in range(3000 if pytestconfig.getoption("--xipc-long") else 300):
        shape = tuple(chance.choices([1, 2, 3, 8, 16], k=chance.randint(0, 3)))
        plain = chance.choice(["uint8", "int16", "float32", "float64", "complex128"])
        to, of = chance.choice([(plain, plain), ("float16", "float32"), ("float32", "float16")])
        whole, dst, there = any_view(chance, shape, to)
        _, src, here = any_view(chance, shape, of)
        first = chance.choice(
            [0, chance.randrange(src.size), 8 * chance.randrange(1 + src.size // 9)]
        )
        count = chance.choice([src.size - first, chance.randint(1, src.size - first)])
        dst.flat[first : first + count] = src.flat[first : first + count]
        cases.append((there, here, first, count))
        expected.append(whole.tobytes())
    landed = mover.run(move, mover.dev, cases)
    assert [case[1][1:] for case, a, b in zip(cases, landed, expected, strict=True) if a != b] == []
