"""FSDP2's DTensors, from two real ranks on loopback."""

import weakref

import pytest

import xipc
from xipc.contract.peer import WAIT
from xipc.contract.probes import eventually


def make_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = (
        nn.Embedding(33, 8),
        nn.LayerNorm(8),
        nn.Linear(8, 1),
        nn.Linear(1, 8),
        nn.Linear(8, 33),
    )
    model = nn.Sequential(*layers)  # one rank's shard of the third is empty
    model[4].weight = model[0].weight
    model.register_buffer("steps", torch.tensor(5))
    return model


def take_a_step(model):
    import torch

    model(torch.arange(4)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    model.zero_grad()


class Rank:
    def __init__(self, rank, store):
        from datetime import timedelta

        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor

        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=WAIT), 2, rank)
        self.model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,)))
        self.gathers = self.most_alive = 0
        alive, gather = weakref.WeakSet(), DTensor.full_tensor

        def counted(sharded):
            # gloo's own thread lets go of a result a moment after the gather has returned.
            eventually(lambda: not alive, "the last whole tensor is dropped")
            alive.add((whole := gather(sharded)).untyped_storage())
            self.gathers, self.most_alive = self.gathers + 1, max(self.most_alive, len(alive))
            return whole

        DTensor.full_tensor = counted

    def push(self, call, form, **options):
        take_a_step(model := self.model)
        self.gathers = 0
        forms = {"module": lambda: model, "state_dict": model.state_dict}
        call(forms.get(form, lambda: iter(model.state_dict().items()))(), **options)
        return self.gathers, self.most_alive


def test_every_rank_makes_the_same_call_and_gathers_one_tensor_at_a_time(dev, spawn, tmp_path):
    import torch

    peers = [spawn(GLOO_SOCKET_IFNAME="lo") for _ in range(2)]
    for number, peer in enumerate(peers):
        peer.begin(Rank, number, str(tmp_path / "store"))
    ranks, plain = [peer.result() for peer in peers], make_model()
    pub = peers[0].dev.publisher("w", 1, dtype="bfloat16")
    silent, tx = peers[1].dev.publisher(None), peers[0].dev.sender("c", 256)
    sub, rx = dev.subscriber("w"), dev.receiver("c")

    def push(call, form, **options):
        take_a_step(plain)
        peers[0].begin(Rank.push, ranks[0], call, form, **options)
        peers[1].begin(Rank.push, ranks[1], silent.publish, form)

    def check(engine, gathers):
        assert [peer.result() for peer in peers] == [(gathers, 1)] * 2
        torch.testing.assert_close(
            engine.float().state_dict(), plain.state_dict(), rtol=2**-7, atol=1e-5
        )

    for form, gathers in (("module", 8), ("state_dict", 9), ("generator", 9)):
        push(pub.publish, form)
        sub.update(engine := make_model().bfloat16(), timeout=WAIT)
        check(engine, gathers)
        push(tx.send_all, form, direct=True)
        rx.recv_into(engine := make_model(), timeout=WAIT)
        check(engine, gathers)

    with sub.latest():  # a rank whose call fails still gathers, or the other would hang
        push(pub.publish, "module", timeout=0)
        with pytest.raises(xipc.WaitTimeoutError):
            peers[0].result()
        assert peers[1].result() == (8, 1)
