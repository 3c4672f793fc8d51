"""Element types. Inside xipc a dtype is DLPack's triple; users see its name."""

import re
from typing import TypeAlias

DType: TypeAlias = tuple[int, int, int]  # code, bits, lanes

BYTE: DType = (1, 8, 1)

_SIZED = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5}
_BITS = {
    "int": (1, 2, 4, 8, 16, 32, 64),
    "uint": (1, 2, 4, 8, 16, 32, 64),
    "float": (16, 32, 64, 128),
    "bfloat": (16,),
    "complex": (32, 64, 128),
}
_SMALL_FLOATS = (  # DLPack's codes 7 to 17
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)
_BY_NAME = {
    **{f"{name}{bits}": (code, bits) for name, code in _SIZED.items() for bits in _BITS[name]},
    "bool": (6, 8),
    **{name: (code, int(name[5])) for code, name in enumerate(_SMALL_FLOATS, 7)},
}
_NAMES = {pair: name for name, pair in _BY_NAME.items()}
_TYPESTR_LETTERS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}


def parse(dtype: object) -> DType:
    """From a name, or from the dtype or scalar type of NumPy, PyTorch, CuPy or JAX."""
    if not getattr(dtype, "isnative", True):
        raise ValueError(f"the dtype {dtype} is not in this machine's byte order")
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    name = {"float": "float64", "int": "int64", "complex": "complex128"}.get(name, name)
    match = re.fullmatch(r"(.+?)(?:_x([1-9]\d{0,3}))?", name)
    if not match or match[1] not in _BY_NAME or (dtype != name and isinstance(dtype, str)):
        error = ValueError if isinstance(dtype, str) else TypeError
        raise error(f"{dtype!r} is not a dtype that xipc knows; it knows {', '.join(_BY_NAME)}")
    return *_BY_NAME[match[1]], int(match[2] or 1)


def name_of(dtype: DType) -> str:
    code, bits, lanes = dtype
    name = _NAMES.get((code, bits), f"code{code}_bits{bits}")
    return name if lanes == 1 else f"{name}_x{lanes}"


def spelled(dtype: DType, shape: tuple[int, ...]) -> str:
    return f"{name_of(dtype)}{list(shape)}"


def to_typestr(dtype: DType) -> str:
    """The array interface's spelling. Types that it lacks become raw bytes."""
    code, bits, lanes = dtype
    letter = _TYPESTR_LETTERS.get(code, "V") if lanes == 1 and dtype != (5, 32, 1) else "V"
    return f"{'|' if bits * lanes == 8 else '<'}{letter}{bits * lanes // 8}"


def from_typestr(typestr: str) -> DType:
    for code, letter in _TYPESTR_LETTERS.items():
        if match := re.fullmatch(f"[<|=]{letter}(1|2|4|8|16)", typestr):
            return code, 8 * int(match[1]), 1
    raise TypeError(f"arrays of typestr {typestr!r} cannot be shared; view them as integers")
