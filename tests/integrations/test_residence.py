"""What `--load-format xipc` does with memory, without vLLM, and so on a GPU too."""

import pytest
import torch

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually
from xipc.integrations.torch import residence

BACKENDS = pytest.mark.parametrize("backend", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])


def layers(device, seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
    model.register_buffer("work_space", torch.zeros(4096))
    return model.requires_grad_(False).to(device)


class Engine:
    def __init__(self, backend, first):
        self.device = torch.device("cpu" if backend == "host" else "cuda:0")
        if first:
            residence._BATCH_BYTES, loaded = 1 << 20, layers(self.device)
            names = [name for name, _ in loaded.named_parameters()]
            tensors = loaded.state_dict(keep_vars=True)
            found = residence.establish(self.device, "model", tensors, names, {"step": 1})
        else:
            found = residence.Residence(self.device, "model", WAIT)
        self.model, self.ones = layers("meta"), torch.ones(512, device=self.device)
        self.model.load_state_dict(found.take_tensors(), assign=True)
        found.guard(self.model)
        self.result = self.model(self.ones)
        if backend != "host":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.result = self.model(self.ones)
            self._graph = graph

    def runs_as(self, seed):
        if self.device.type == "cpu":
            self.result = self.model(self.ones)
        else:
            self._graph.replay()
        return torch.allclose(self.result, layers(self.device, seed)(self.ones), atol=1e-5)

    def shared(self):
        holds = xipc.runtime.readonly.holds
        return [holds(each.data_ptr()) for each in self.model.state_dict().values()]

    def write(self, seed):
        before = [each.data_ptr() for each in self.model.parameters()]
        self.model.load_state_dict(layers(self.device, seed).state_dict())
        assert [each.data_ptr() for each in self.model.parameters()] == before


@BACKENDS
def test_a_write_gives_an_engine_its_own_weights_under_its_graph(spawn, backend):
    peers = [spawn(backend) for _ in range(3)]
    first, second = peers[0].run(Engine, backend, True), peers[1].run(Engine, backend, False)
    assert first.shared() == second.shared() == [False] + [True] * 6
    first.write(1)
    third = peers[2].run(Engine, backend, False)
    assert (first.runs_as(1), second.runs_as(0), third.runs_as(0)) == (True, True, True)
    assert not any(first.shared())
    peers[1].kill()
    third.write(2)
    assert (first.runs_as(1), third.runs_as(2)) == (True, True)
    for peer in (peers[0], peers[2]):
        eventually(lambda peer=peer: not peer.run(exports), "the old weights to be freed")


def exports():
    return any(each.exports for each in xipc.sharing.exporting.server.local_servers().values())


def write_without_room(engine):
    def refuse(nbytes):
        raise xipc.DriverError("out of memory")

    xipc.backend.memfd.MEMFD.create = refuse
    try:
        engine.write(1)
    finally:
        del xipc.backend.memfd.MEMFD.create


def test_without_room_for_its_own_the_write_is_refused_and_can_be_tried_again(peer):
    engine = peer.run(Engine, "host", True)
    with pytest.raises(RuntimeError, match=r"does not fit.*as they were"):
        peer.run(write_without_room, engine)
    assert engine.runs_as(0)
    engine.write(1)
    assert engine.runs_as(1)


def leave_no_room(dev):
    dev._context.driver.free_bytes = lambda: 1 << 20


def test_weights_that_others_hold_are_left_whole_and_kept_unless_all_of_a_copy_fits(spawn, peer):
    other = spawn()
    engine, _other = peer.run(Engine, "host", True), other.run(Engine, "host", False)
    peer.run(leave_no_room, peer.dev)
    with pytest.raises(RuntimeError, match="1048576 are free"):
        engine.write(1)
    assert engine.shared() == [False] + [True] * 6
    other.kill()
    assert peer.dev.import_("model", timeout=WAIT)["about"] == {"step": 1}
    engine.write(1)  # alone, it needs room for one batch only
    assert engine.runs_as(1)


def reserved(engine):
    found = residence._guarded[engine.model]
    return found.reserve_room() and found._room is not None and found._room.nbytes == found.nbytes


def test_room_is_set_aside_only_if_others_hold_the_weights(spawn, peer):
    first, other = peer.run(Engine, "host", True), spawn()
    assert not peer.run(reserved, first)
    assert other.run(reserved, other.run(Engine, "host", False)) and peer.run(reserved, first)
