"""NumPy, PyTorch and JAX arrays on the host backend, between real processes."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import xipc
from tensors import LAYOUTS, TORCH_DTYPES, describe, describe_import, layouts_of, shared
from xipc.contract.probes import MOMENT, held_stream
from xipc.contract.waits import assert_held
from xipc.memory import dtypes, frameworks


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.asan
def test_every_layout_and_dtype_arrives_as_it_was(dev, peer, copy):
    tree = layouts_of(torch, lambda source: shared(dev, source))
    assert set(tree) == {*LAYOUTS, *TORCH_DTYPES}
    handle = dev.export(tree, copy=copy)
    assert peer.run(describe_import, peer.dev, handle) == describe(tree)


def test_pytorch_without_the_exchange_api_takes_the_dlpack_route(dev, monkeypatch):
    tree = layouts_of(torch, lambda source: shared(dev, source))
    assert frameworks.torch_exchange() is not None
    monkeypatch.setattr(frameworks.named("torch"), "exchange", None)
    imported = describe_import(dev, dev.export(tree))
    assert {key: value[::2] for key, value in imported.items()} == {
        key: value[::2] for key, value in describe(tree).items()
    }


def test_every_dlpack_dtype_keeps_its_name_and_size(dev, peer):
    names = [*dtypes._BY_NAME, "float4_e2m1fn_x2", "float32_x4"]
    arrays = [dev.alloc(512).view((3, 8), name) for name in names]
    imported = peer.dev.import_(dev.export(arrays))
    assert [(a.dtype, a.nbytes) for a in imported] == [(a.dtype, a.nbytes) for a in arrays]
    assert [array.dtype for array in arrays] == names
    assert arrays[names.index("float6_e2m3fn")].nbytes == 18


def add_one(dev, handle, framework):
    array = dev.import_(handle, framework=framework)
    array += 1


@pytest.mark.parametrize("consumer", ["torch", "numpy"])
@pytest.mark.parametrize("producer", [torch, np], ids=["torch", "numpy"])
def test_a_view_of_shared_memory_is_exported_without_a_copy(dev, peer, producer, consumer):
    whole = producer.from_dlpack(dev.empty((3, 4), "int32"))
    whole[...] = 0
    peer.run(add_one, peer.dev, dev.export(whole[1:, 2]), consumer)
    assert whole.tolist() == [[0] * 4, [0, 0, 1, 0], [0, 0, 1, 0]]


def test_ordinary_host_arrays_are_refused_with_their_key_and_the_way_out(dev):
    for array in (np.zeros(3), torch.zeros(3)):
        assert (dev.inspect(array).kind, dev.inspect(array).exportable) == ("pageable", False)
        with pytest.raises(xipc.NotExportableError, match=r"\['a'\]\[1\].*host memory.*copy=None"):
            dev.export({"a": [dev.empty(1, "int8"), array]})


def test_copy_none_copies_only_what_it_must_and_true_packs_everything(dev):
    tree = [np.from_dlpack(dev.empty(3, "float16")), np.ones(3, "float16"), np.ones(1, "float32")]
    some, packed = (dev.import_(dev.export(tree, copy=copy)) for copy in (None, True))
    assert some[0].ptr == tree[0].ctypes.data != packed[0].ptr
    assert len({dev.inspect(array).base for array in some}) == 2
    assert len({dev.inspect(array).base for array in packed}) == 1
    assert all(array.ptr % 256 == 0 for array in packed)
    assert np.asarray(packed[2]).tolist() == [1.0]


def test_copies_keep_overlaps_negative_strides_and_alignment(dev):
    raw = np.arange(64, dtype="uint8")
    tree = {"bytes": raw[3:], "words": raw[8:].view("uint64"), "back": raw[::-2]}
    imported = dev.import_(dev.export(tree, copy=True), framework="numpy")
    assert all((imported[key] == tree[key]).all() and imported[key].flags.aligned for key in tree)
    imported["words"][-1] = 0
    assert imported["bytes"][-1] == imported["back"][0] == 0


def tied_model():
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 5, bias=False)
    )
    model[2].weight = model[0].weight
    return model.eval()


def run_model(dev, handle):
    state, model = dev.import_(handle, framework="torch"), tied_model()
    versions = repr(state._metadata)
    model.load_state_dict(state, assign=True)
    tied = state["0.weight"].data_ptr() == state["2.weight"].data_ptr()
    return list(state), versions, tied, model(torch.arange(5)).tolist()


def test_a_state_dict_keeps_its_order_and_tied_weights(dev, peer):
    model = tied_model()
    state = model.state_dict()
    expected = list(state), repr(state._metadata), True, model(torch.arange(5)).tolist()
    assert peer.run(run_model, peer.dev, dev.export(state, copy=None)) == expected


def count_driver_imports(dev, handle):
    driver, calls = dev._context.driver, []
    original = driver.import_memory
    driver.import_memory = lambda *args: calls.append(args) or original(*args)
    return len(dev.import_(handle, framework="torch")), len(calls)


def test_there_is_one_import_for_each_allocation(dev, peer):
    rows = [torch.from_dlpack(dev.empty((10_000, 2), "int8")).unbind() for _ in "12"]
    handle = dev.export([*rows[0], *rows[1]])
    assert peer.run(count_driver_imports, peer.dev, handle) == (20_000, 2)


def pass_on(dev, handles):
    tensors = [dev.import_(handle, framework="torch") for handle in handles]
    return dev.export(tensors[1][1:], once=True)


def test_a_forwarded_tensor_holds_the_export_that_it_came_from(dev, spawn):
    middle, far = spawn(), spawn()
    whole = torch.from_dlpack(dev.empty(4, "int8")).zero_()
    handles = [dev.export(half) for half in whole.chunk(2)]
    imported = far.dev.import_(middle.run(pass_on, middle.dev, handles), framework="numpy")
    middle.kill()
    dev.wait_released(handles[0], 30)
    assert_held(dev, handles[1])
    imported.fill(9)
    assert whole.tolist() == [0, 0, 0, 9]


def pass_on_behind_a_slow_write(dev, handle, writer):
    imports = [dev.import_(handle), dev.import_(handle)]
    tensor, (slow, gate) = torch.from_dlpack(imports[writer]), held_stream(dev)
    dev.copy(imports[writer], np.full(4, 7, "int8"), slow)
    return dev.export(tensor), gate


@pytest.mark.parametrize("writer", [0, 1])
def test_a_tensor_of_memory_imported_twice_follows_the_streams_of_both(dev, peer, writer):
    first = dev.export(dev.empty(4, "int8"))
    sent = peer.run(pass_on_behind_a_slow_write, peer.dev, first, writer)
    with pytest.raises(xipc.WaitTimeoutError):
        dev.import_(sent[0], framework="numpy", timeout=2 * MOMENT)
    sent[1].set(1)
    assert dev.import_(sent[0], framework="numpy").tolist() == [7] * 4


def freed():
    tensor = torch.ones(8)[2:]
    tensor.untyped_storage().resize_(0)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(4)


class Wrapper(torch.Tensor):
    """Built as a DTensor is."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4,))

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        return cls()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), TypeError, "dense"),
        (lambda: torch.empty(2, device="meta"), TypeError, "dense"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj(), ValueError, "resolve_conj"),
        (freed, TypeError, "no memory"),
        (fake, TypeError, "no memory"),
        (Wrapper, TypeError, "to_local"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "DLPack"),
        (lambda: torch.empty(2, dtype=torch.bits8), TypeError, "DLPack"),
        (lambda: np.array(["text"]), TypeError, "DLPack"),
        (lambda: np.ones(2, ">i4"), TypeError, "DLPack"),
    ],
)
def test_what_is_not_plain_memory_is_refused(dev, make, error, cause):
    with pytest.raises(error, match=rf"\['odd'\].*{cause}"):
        dev.export({"odd": make()}, copy=True)


@pytest.mark.parametrize(
    ("framework", "view", "cause"),
    [
        ("jax", (4, "int32", 4), "aligned"),
        ("jax", (4, "int32", 0, [8]), "gaps"),
        ("jax", (4, "int64"), "narrow"),
        ("torch", (4, "int32", 12, [-4]), "negative"),
        ("torch", (4, "float8_e3m4"), "dtype"),
        ("numpy", (4, "float4_e2m1fn_x2"), "dtype"),
    ],
)
def test_a_consumer_that_would_copy_narrow_or_crash_is_refused(dev, peer, framework, view, cause):
    handle = dev.export({"w": dev.alloc(64).view(*view)})
    with pytest.raises(ValueError, match=rf"\['w'\].*{cause}"):
        peer.dev.import_(handle, framework=framework)
    dev.revoke(handle)
    dev.wait_released(handle, 30)


def through_jax(dev, handle):
    array = dev.import_(handle, framework="jax")
    return array.tolist(), dev.export(array), dev.export(array * 2, copy=None)


def test_jax_consumes_forwards_and_produces(dev, spawn):
    peer = spawn(JAX_PLATFORMS="cpu")
    source = shared(dev, torch.arange(6.0).view(2, 3)).T
    seen, forwarded, doubled = peer.run(through_jax, peer.dev, dev.export(source))
    assert seen == source.tolist()
    assert dev.import_(forwarded).ptr == source.data_ptr()
    assert dev.import_(doubled, framework="numpy").tolist() == (2 * source).tolist()


def copy_into_jax(dev):
    import jax.numpy as jnp

    target = jnp.zeros(16, "int8")
    with pytest.raises(ValueError, match="JAX's arrays are read-only"):
        dev.copy(target, np.ones(16, "int8"))
    return int(target.sum())


def test_a_copy_does_not_write_into_jax(spawn):
    peer = spawn(JAX_PLATFORMS="cpu")
    assert peer.run(copy_into_jax, peer.dev) == 0


def test_a_copy_ignores_the_stride_of_a_dimension_of_one(dev):
    source, target = np.arange(6).reshape(2, 3).T[:, None], np.zeros((2, 1, 3), int).T
    assert source.strides != target.strides
    dev.copy(target, source)
    assert target.tolist() == source.tolist()
