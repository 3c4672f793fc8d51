"""mypy accepts a user's right program, and finds the mistakes in a wrong one."""

import re

import pytest

from standins import ROOT

SOURCE = ROOT / "src"
PROGRAM = """
from typing import Any, assert_type

import torch
import xipc

dev = xipc.open()
tx, rx = dev.sender("frames", 64, policy="latest"), dev.receiver("frames")
sub, q = dev.subscriber("policy"), dev.queue("jobs")

assert_type(dev.import_(dev.export(dev.alloc(8))), xipc.Buffer)
assert_type(dev.import_(dev.export(dev.signal())), xipc.Signal)
assert_type(dev.import_(dev.export(dev.empty(2, "int8")), "torch"), torch.Tensor)
assert_type(dev.import_("model", framework="jax"), Any)
with tx.reserve(2, "int8") as array, q.reserve(2, "int8", framework="torch") as tensor:
    assert_type(array, xipc.Array)
    assert_type(tensor, torch.Tensor)
with sub.latest("torch") as snapshot:
    assert_type(snapshot.weights, dict[str, torch.Tensor])
for pair in rx.recv_all():
    assert_type(pair, tuple[str, xipc.Array])
assert_type(rx.recv("torch").data, Any)
frames: xipc.Receiver[torch.Tensor] = dev.receiver("frames")
for message in frames:
    assert_type(message.data, torch.Tensor)
jobs: xipc.Queue[dict[str, torch.Tensor]] = dev.queue("jobs")
assert_type(jobs.get_many(4)[0].data["ids"], torch.Tensor)
jobs.put({"ids": tensor})
q.put(tensor)
assert_type(xipc.integrations.torch.share_(tensor), torch.Tensor)
try:
    rx.recv_into({})
except (xipc.XipcError, xipc.MismatchError) as error:
    print(sorted(error.written), len(error.damaged))

dev.import_("model", framework="pytorch")  # call-overload
rx.recv(framework="pytorch")  # arg-type
dev.sender("frames", 64, policy="newest")  # arg-type
dev.import_(dev.export(dev.signal())).read()  # attr-defined
frames.recv().data.no_such_method()  # attr-defined
sub.update({}).version  # union-attr
jobs.put(tensor)  # arg-type
jobs.request([tensor])  # arg-type
"""


def test_mypy_finds_the_mistakes_and_nothing_else(python, tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    # PyTorch's own types would take most of a minute to read.
    (tmp_path / "torch.pyi").write_text("class Tensor: ...")
    options = ["--strict", "--follow-imports=silent", "--no-site-packages", "--no-error-summary"]
    result = python("-m", "mypy", *options, "user.py", MYPYPATH=str(SOURCE))
    found = re.findall(r"^user.py:(\d+): error: .*\[(.*)\]$", result.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    marked = [(str(n), line.split("  # ")[1]) for n, line in lines if "  # " in line]
    assert found == marked, result.stdout + result.stderr


@pytest.mark.parametrize(
    "name", ["Batch", "Handle", "Item", "Message", "Queue", "Receiver", "Reply", "Snapshot"]
)
def test_annotations_work_at_run_time(name):
    import xipc

    assert getattr(xipc, name)[int].__origin__ is getattr(xipc, name)
