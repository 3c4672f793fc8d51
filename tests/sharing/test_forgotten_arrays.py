"""An unnamed export lasts while its program has any alias of a framework's array, and no longer."""

import gc

import jax
import numpy as np
import pytest
import torch

import xipc
from gpu_tensors import new_tensor
from xipc.contract.peer import WAIT
from xipc.contract.test_forgotten_exports import text_of
from xipc.integrations.torch import share_


def in_xipcs(dev, convert):
    return convert(dev.empty(64, "uint8"))


def with_a_view(array):
    return array[8:], array[:8]


def beside_its_array(dev):
    return torch.from_dlpack(array := dev.empty(64, "uint8")), array


def on_the_gpu(library):
    if library == "cupy":
        import cupy

        return with_a_view(cupy.zeros(64, "uint8"))
    if library == "jax":
        return (jax.numpy.zeros(64, "uint8") + 1,) * 2
    return with_a_view(new_tensor(bytes(64)))


CASES = {
    "torch": lambda dev: with_a_view(share_(torch.zeros(64))),
    "torch's storage": lambda dev: (x := share_(torch.zeros(64)), x.untyped_storage()),
    "the array under torch": beside_its_array,
    "numpy": lambda dev: with_a_view(in_xipcs(dev, np.from_dlpack)),
    "jax": lambda dev: (in_xipcs(dev, jax.dlpack.from_dlpack),) * 2,
    "a copy of torch": lambda dev: with_a_view(torch.zeros(64)),
    "a copy of numpy": lambda dev: with_a_view(np.zeros(64)),
}
"""Each gives the array to export, and the alias to keep."""


def is_open_after_an_import(dev, text):
    dev.import_(text)
    dev.wait_released(text, WAIT)
    gc.collect()
    dev.empty_cache()
    try:
        return bool(dev.import_(text))
    except xipc.StaleHandleError:
        return False


def check(dev, make, *args):
    array, alias = make(*args)
    texts = [text_of(dev.export(array, copy=None)) for _ in "12"]
    del array
    assert all(is_open_after_an_import(dev, text) for text in texts)
    dev.revoke(texts.pop())
    del alias
    # JAX lets go of a dropped array's memory only at the next collection.
    assert not all(is_open_after_an_import(dev, texts[0]) for _ in "12")


@pytest.mark.parametrize("case", CASES)
def test_an_alias_keeps_the_export(dev, case):
    check(dev, CASES[case], dev)


@pytest.mark.gpu
def test_an_alias_on_a_gpu_keeps_the_export(spawn):
    owner = spawn("cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    for library in ("torch", "cupy", "jax"):
        owner.run(check, owner.dev, on_the_gpu, library)
