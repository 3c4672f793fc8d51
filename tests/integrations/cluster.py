"""Two nodes on one machine. Run it in namespaces of its own, where there is only loopback.

A node is a mount namespace with its own boot id and XIPC_DIR, which is all that xipc can tell.
"""

import fcntl
import os
import secrets
import socket
import struct
import subprocess
import sys
import uuid
from pathlib import Path

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
SIOCSIFFLAGS, UP = 0x8914, 1


def on_new_node(name, *command):
    node = Path(f"node-{name}").resolve()
    node.write_text(str(uuid.uuid4()))
    enter = f'mount --bind "$0" {BOOT_ID} && exec "$@"'
    env = {**os.environ, "XIPC_DIR": f"{node}.xipc"}
    return subprocess.Popen(["unshare", "--mount", "sh", "-c", enter, node, *command], env=env)


def resident():
    import torch

    torch.save({"weight": torch.ones(8, 8), "bias": torch.full((8,), 2.0)}, "model.pt")
    torchrun(EXAMPLES / "torchrun_ranks.py", "model.pt")


def sync():
    torchrun(EXAMPLES / "torchrun_weight_sync.py")


def torchrun(*script):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", "--master-port=29500"]
    nodes = [on_new_node(rank, *launch, f"--node-rank={rank}", *script) for rank in (0, 1)]
    assert [node.wait(240) for node in nodes] == [0, 0]


def ray():
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    import ray

    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(EXAMPLES), str(HERE), os.environ.get("PYTHONPATH", "")]
    )
    sys.path.insert(0, str(EXAMPLES))
    import ray_actors

    import ray_scenarios

    start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=2"]
    start += ["--disable-usage-stats", f"--object-store-memory={80 << 20}"]
    head = ["--head", "--port=6379", "--include-dashboard=false"]
    for name, arguments in (("one", head), ("other", ["--address=127.0.0.1:6379"])):
        resources = f'--resources={{"{name}": 1}}'
        assert on_new_node(name, *start, *arguments, resources).wait(120) == 0
    ray.init("127.0.0.1:6379")
    # The driver moves to the node that Ray has put it on.
    here = next(n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
    node = Path("node-one" if "one" in here["Resources"] else "node-other").resolve()
    subprocess.run(["mount", "--bind", node, BOOT_ID], check=True)
    os.environ["XIPC_DIR"] = f"{node}.xipc"
    ray_actors.main()
    ray_scenarios.run_all()


def bench():
    subprocess.run([sys.executable, "-m", "xipc", "bench", "--only=ray", *sys.argv[2:]], check=True)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP))
    socket.sethostname("localhost")
    {"resident": resident, "sync": sync, "ray": ray, "bench": bench}[sys.argv[1]]()
