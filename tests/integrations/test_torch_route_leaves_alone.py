"""PyTorch's own events and `reduce_tensor` work after `install()` as they did before."""

import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor

from in_peer import runs_in
from test_torch_route import Worker, context, keep, set_up, settled, total
from xipc.contract.peer import DEADLINE

pytestmark = pytest.mark.gpu
HALF_A_SECOND = 1_000_000_000  # in the GPU's cycles


@pytest.fixture
def program(spawn):
    peer = spawn("cuda")
    peer.run(set_up)
    return peer


def record_late(event):
    torch.cuda._sleep(HALF_A_SECOND)
    event.record()


def double_after(kept, event, tensor):
    event.wait()
    tensor.mul_(2)


@runs_in("program")
def test_an_event_orders_the_tensor_that_it_comes_with():
    tensor, event = torch.zeros(2, device="cuda"), torch.cuda.Event(interprocess=True)
    with Worker() as worker:
        worker(keep, "it", tensor.add_(0))
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(HALF_A_SECOND)
            tensor.add_(1)
            event.record()
        worker(double_after, event, tensor)  # only the event knows of that stream
    assert settled(tensor).tolist() == [2, 2]


def take_turns(event, pipe, records):
    """One side records behind a slow kernel. The other finds it pending, and then reached."""
    if isinstance(event, bytes):
        event = torch.cuda.Event.from_ipc_handle(torch.cuda.current_device(), event)
    torch.cuda._sleep(1), torch.cuda.synchronize()  # loads the kernel
    pipe.send("ready")
    assert pipe.poll(DEADLINE) and pipe.recv() == "ready"
    if records:
        record_late(event)
        pipe.send("recorded")
        assert pipe.poll(DEADLINE) and pipe.recv() == "reached"
        assert event.query()
    else:
        assert pipe.poll(DEADLINE) and pipe.recv() == "recorded"
        assert not event.query()
        event.synchronize()
        pipe.send("reached")
    pipe.send("done")
    assert pipe.poll(DEADLINE) and pipe.recv() == "done"


@pytest.mark.parametrize(
    ("by_handle", "parent_records"), [(False, True), (True, True), (True, False)]
)
@runs_in("program")
def test_an_event_is_one_in_both_processes(by_handle, parent_records):
    event, (ours, theirs) = torch.cuda.Event(interprocess=True), context.Pipe()
    args = event.ipc_handle() if by_handle else event, theirs, not parent_records
    (child := context.Process(target=take_turns, args=args, daemon=True)).start()
    take_turns(event, ours, parent_records)
    child.join(DEADLINE)
    assert child.exitcode == 0


def rebuild_and_add_one(kept, rebuild, args):
    return total(rebuild(*args).add_(1))


@runs_in("program")
def test_a_tensor_that_is_reduced_by_hand_is_rebuilt_by_hand():
    tensor = settled(torch.ones(2, device="cuda"))
    with Worker() as worker:
        assert worker(rebuild_and_add_one, *reduce_tensor(tensor)) == 4 == total(tensor)
