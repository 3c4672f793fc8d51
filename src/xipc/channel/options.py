"""The arguments of `Device.sender` and `Device.receiver`, checked."""

from typing import NamedTuple

from xipc._native import ext
from xipc.backend import Kind
from xipc.channel.identity import identify
from xipc.runtime.arguments import choice, count, integer
from xipc.runtime.hints import Policy
from xipc.sharing.protocol.messages import Terms

NO_BACKLOG = 'backlog is for policy="latest"; under "block", a receiver gets every message'
_USUAL_SLOTS = 3


class Options(NamedTuple):
    slot_bytes: int | None
    slots: int
    policy: Policy
    max_receivers: int | None
    max_held: int | None
    require_receiver: bool | None
    kind: Kind


def sender_options(
    slot_bytes: int | None,
    slots: int | None,
    policy: Policy,
    max_receivers: int | None,
    max_held: int | None,
    require_receiver: bool | None,
    kind: Kind,
) -> Options:
    _check_policy(policy)
    slot_bytes = count("slot_bytes", slot_bytes)
    max_receivers = count("max_receivers", max_receivers)
    max_held = count("max_held", max_held, ext.MAX_SLOTS)
    slots = count("slots", slots, ext.MAX_SLOTS) or _USUAL_SLOTS
    require_receiver = choice("require_receiver", require_receiver)
    return Options(slot_bytes, slots, policy, max_receivers, max_held, require_receiver, kind)


def receiver_terms(policy: Policy | None, backlog: int, reconnect: bool) -> Terms:
    if policy is not None:
        _check_policy(policy)
    backlog = integer("backlog", backlog, ext.MOST_BACKLOG + 1, least=1)
    if policy == "block" and backlog > 1:
        raise ValueError(NO_BACKLOG)
    stage, copy = identify() if reconnect else (None, frozenset())
    return Terms(stage=stage, copy=copy, policy=policy, backlog=backlog)


def _check_policy(policy: object) -> None:
    if policy not in ("block", "latest"):
        raise ValueError(f'policy must be "block" or "latest", not {policy!r}')
