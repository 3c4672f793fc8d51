"""Two users in one XIPC_GROUP. It is their primary group, since some sandboxes tell no others."""

from collections.abc import Callable

import pytest

import xipc
from xipc.contract.peer import WAIT, Peer
from xipc.contract.probes import contents, filled
from xipc.stress.kinds import try_each_kind
from xipc.stress.users import ALICE, BOB, EVE, TEAM

pytestmark = pytest.mark.usefixtures("lasting_memory")


@pytest.fixture
def team(user: Callable[..., Peer]) -> list[Peer]:
    return [user(uid, TEAM, gid=TEAM) for uid in (ALICE, BOB)]


def test_an_export_reaches_a_member_and_nobody_else(
    dev: xipc.Device, team: list[Peer], user: Callable[..., Peer]
) -> None:
    (alice, bob), eve = team, user(EVE)
    buffer = alice.run(filled, alice.dev, b"outside", dev._context.lasting_kind.name)
    handle = alice.dev.export(buffer, name="model")
    bob.dev.import_("model", timeout=WAIT).write(b" in")
    assert buffer.read() == b" inside"
    for target in (handle, "model"):
        with pytest.raises(xipc.XipcError, match="XIPC_GROUP"):
            eve.dev.import_(target, timeout=0)


def test_each_kind_works_or_names_one_that_does(
    dev: xipc.Device, team: list[Peer], report: Callable[[str], None]
) -> None:
    report(try_each_kind(dev, *team))


def test_a_channel_crosses_and_a_death_is_noticed(team: list[Peer]) -> None:
    alice, bob = team
    tx = alice.dev.sender("frames", 8)
    rx = bob.dev.receiver("frames", timeout=WAIT)
    tx.send(alice.run(filled, alice.dev, b"a frame"))
    assert bob.run(contents, bob.dev, rx.recv(timeout=WAIT).data) == b"a frame"
    alice.kill()
    with pytest.raises(xipc.PeerLostError):
        rx.recv(timeout=WAIT)


def test_a_request_and_its_reply_cross(team: list[Peer]) -> None:
    alice, bob = team
    hers = alice.dev.queue("work", create=True, nbytes=1 << 20)
    his = bob.dev.queue("work", timeout=WAIT)
    pending = hers.request(alice.run(filled, alice.dev, b"question"))
    item = his.get(timeout=WAIT)
    assert bob.run(contents, bob.dev, item.data) == b"question"
    item.reply(bob.run(filled, bob.dev, b"answer"))
    assert alice.run(contents, alice.dev, pending.result(timeout=WAIT).data) == b"answer"


def test_a_subscriber_follows_a_publisher_and_another_users_successor(
    team: list[Peer], user: Callable[..., Peer]
) -> None:
    alice, bob = team
    pub = alice.dev.publisher("policy")
    sub = bob.dev.subscriber("policy", timeout=WAIT)
    weights = {"w": bob.run(filled, bob.dev, b"none")}
    pub.publish({"w": alice.run(filled, alice.dev, b"hers")})
    sub.update(weights, timeout=WAIT)
    assert weights["w"].read() == b"hers"
    alice.kill()
    with pytest.raises(xipc.PeerLostError):
        sub.update(weights, timeout=WAIT)
    eve = user(EVE, TEAM, gid=TEAM)
    pub = eve.dev.publisher("policy")
    pub.publish({"w": eve.run(filled, eve.dev, b"next")})
    sub.update(weights, timeout=WAIT)
    assert weights["w"].read() == b"next"
