r"""The packing kernel. It ships as PTX, so that users need no toolkit. To make that again:

nvcc -ptx -arch=compute_75 ../xipc/backend/packing.cu
sed -i -e "/^\/\//d" -e "s/^.version .*/.version 8.1/" packing.ptx    (for driver 530 on)
echo "// $(cat ../xipc/backend/*.cu* | sha256sum)" >> packing.ptx
"""

from functools import partial
from importlib.resources import files

from cuda.bindings import driver as cu

from xipc.backend import PackingKernel
from xipc_cuda.calls import Gpu, address_of


def load(gpu: Gpu) -> PackingKernel:
    """Raises `DriverError` if the GPU or its driver is too old for the kernel."""
    ptx = files(__package__).joinpath("packing.ptx").read_bytes()
    action = "load the kernel, which needs driver 530 and compute capability 7.5"
    module = gpu.call(action, cu.cuModuleLoadData, ptx + b"\0")
    find = partial(gpu.call, "find the kernel", cu.cuModuleGetFunction, module)
    return PackingKernel(
        batch_copy=int(find(b"batch_copy")),
        few_copies=int(find(b"few_copies")),
        table_words=4000,  # an argument may have 32,764 bytes
        launch=partial(gpu.call, "launch the packing kernel", cu.cuLaunchKernel),
        launch_address=address_of("cuLaunchKernel"),
    )
