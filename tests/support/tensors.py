"""Awkward PyTorch tensors, for the host's tests and the GPU's."""

LAYOUTS = {
    "whole": lambda t: t,
    "offset": lambda t: t[2:],
    "column": lambda t: t[:, 3],
    "transposed": lambda t: t.T,
    "stepped": lambda t: t[::2, 1::3],
    "broadcast": lambda t: t[1].expand(4, -1),
    "zero-d": lambda t: t[3, 4],
    "empty": lambda t: t[:0],
    "parameter": lambda t: __import__("torch").nn.Parameter(t[1:3]),
    "needs-grad": lambda t: t.detach().requires_grad_()[1],
}
TORCH_DTYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2"),
]


def layouts_of(torch, place):
    """`place` moves a CPU tensor to where it is to be shared from."""
    grid, bits = place(torch.rand(6, 8)), place(torch.randint(2, (64,), dtype=torch.uint8))
    return {
        **{name: view(grid) for name, view in LAYOUTS.items()},
        **{name: bits.view(getattr(torch, name)) for name in TORCH_DTYPES},
    }


def shared(dev, source):
    """A copy of a CPU tensor in xipc's memory."""
    import torch

    return torch.from_dlpack(dev.empty(source.shape, source.dtype)).copy_(source)


def describe(tree):
    import torch

    def raw(tensor):
        tensor = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
        return bytes(flat.view(torch.uint8).tolist()) if flat.numel() else b""

    return {
        key: ((tuple(t.shape), str(t.dtype), t.device.type), t.stride(), raw(t))
        for key, t in tree.items()
    }


def describe_import(dev, handle):
    return describe(dev.import_(handle, framework="torch"))
