"""Live tests of one backend. Its driver runs only in other processes, which may crash or hang."""

import importlib
import importlib.util
import operator
import secrets
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from subprocess import TimeoutExpired
from typing import Any, TypeAlias

import xipc
from xipc.backend import Driver
from xipc.backend.packing_check import check_against_the_cpu
from xipc.cli.doctor.switching import time_turns
from xipc.contract.peer import Peer, PeerDiedError
from xipc.contract.probes import driver_exports, filled, pattern, streams_can_wait
from xipc.device import context_in
from xipc.runtime.context import devices_of, is_gpu, status

PASSED, FAILED, REFUSED, EXPORTS_NOW = "passed", "failed", "refused, as declared", "exports now"
PLAIN_COPIES, ON_THE_HOST = "plain copies", "on the host"
KERNEL = "packing kernel"
_PATIENCE = 30.0
_COMPILING = 120.0
_NBYTES = 4096


Json: TypeAlias = dict[str, Any]
"""A part of the report, as it is printed."""
_Outcome: TypeAlias = tuple[str, str | None]
"""One of the results above, or "" if the trial does not apply; and any more to say of it."""


class _Pair:
    """Two processes with the device open. After a failure there are two new ones."""

    def __init__(self, backend: str, index: int) -> None:
        self._backend, self._index = backend, index
        self._sides: list[tuple[Peer, xipc.Device]] = []
        self._peers: list[Peer] = []
        self.spared = False

    def start(self) -> Peer:
        self._peers.append(peer := Peer(self._backend))
        peer.patience = _PATIENCE
        return peer

    def side(self, number: int) -> tuple[Peer, xipc.Device]:
        while len(self._sides) <= number:
            peer = self.start()
            self._sides.append((peer, peer.run(xipc.open, self._backend, self._index)))
        return self._sides[number]

    def close(self) -> None:
        for peer, dev in self._sides:
            peer.patience = 1.0
            with suppress(Exception):  # so that it leaves no socket behind
                dev.close()
        self._sides.clear()
        while self._peers:
            (peer := self._peers.pop()).spared = self.spared
            with suppress(AssertionError, TimeoutExpired):  # its trial has failed, and says why
                peer.close()


def examine(backend: str, index: int) -> Json:
    found: Json = {"name": backend, "available": False, "reason": None, "gpu": None}
    found |= {"devices": [], "tried": None, "kinds": [], "tests": [], "versions": {}}
    found |= {"shares_faults": False, "turn": None}
    with closing(_Pair(backend, index)) as pair:
        try:
            found |= pair.start().run(_describe, backend, index)
        except Exception as error:
            found["reason"] = _cause(error)
        if not found["available"]:
            return found
        pair.spared = found["shares_faults"]
        for kind in found["kinds"]:
            trial = _share if kind["exportable"] else _try_the_driver
            found["tests"].append(_test(kind["name"], pair, partial(trial, pair, kind)))
        found["tests"].append(_test("stream waits", pair, partial(_take_turns, pair)))
        for name, optional in ((KERNEL, _try_the_kernel), ("frameworks", _import_frameworks)):
            if (test := _test(name, pair, partial(_in_a_peer, pair, optional)))["result"]:
                found["tests"].append(test)
        if {"name": KERNEL, "result": PASSED, "detail": None} in found["tests"]:
            found["tests"].append(_test("a turn", pair, partial(_time_a_turn, pair, found)))
    return found


def _describe(backend: str, index: int) -> Json:
    found = asdict(status(backend))
    if found["available"]:
        devices = devices_of(backend)
        dev = xipc.open(backend, index)
        kinds = [asdict(kind) for kind in dev.kinds.values()]
        found["gpu"] = is_gpu(backend)
        found["versions"] = dict(context_in(dev).driver.versions())
        found["shares_faults"] = context_in(dev).driver.shares_faults
        found |= {"devices": [asdict(device) for device in devices], "tried": index, "kinds": kinds}
    return found


def _test(name: str, pair: _Pair, trial: Callable[[], _Outcome]) -> Json:
    try:
        result, detail = trial()
    except Exception as error:
        result, detail = FAILED, _cause(error)
        pair.close()
    return {"name": name, "result": result, "detail": detail}


def _cause(error: Exception) -> str:
    text = " ".join(str(error).split())
    return f"the process died with {text}" if isinstance(error, PeerDiedError) else text


def _share(pair: _Pair, kind: Json) -> _Outcome:
    (owner, owners), (_, users) = pair.side(0), pair.side(1)
    nbytes = min(_NBYTES, kind["max_nbytes"] or _NBYTES)
    buffer = owner.run(filled, owners, pattern(nbytes, 1), kind["name"])
    imported = users.import_(owners.export(buffer, once=True))
    if imported.read() != pattern(nbytes, 1):
        return FAILED, "the importer reads other bytes than the exporter wrote"
    imported.write(pattern(nbytes, 2))
    if buffer.read() != pattern(nbytes, 2):
        return FAILED, "the exporter does not see the importer's writes"
    return PASSED, None


def _try_the_driver(pair: _Pair, kind: Json) -> _Outcome:
    peer, dev = pair.side(0)
    try:
        exports = peer.run(driver_exports, dev, kind["name"])
    except PeerDiedError:
        pair.close()
        return REFUSED, f"{kind['reason']} (asking for a handle crashes the runtime)"
    if not exports:
        return REFUSED, kind["reason"]
    return EXPORTS_NOW, (
        "this runtime gives a handle for it, although the backend declares that it cannot. xipc "
        "still refuses it; please report this, with the runtime's version."
    )


def _take_turns(pair: _Pair) -> _Outcome:
    (owner, owners), (_, users) = pair.side(0), pair.side(1)
    if not owner.run(streams_can_wait, owners):
        return ON_THE_HOST, "this backend's streams cannot wait, so the calling thread does"
    signal, ours, theirs = owners.signal(), owners.stream(), users.stream()
    imported = users.import_(owners.export(signal, once=True))
    imported.wait_on(theirs, 1)
    imported.set_on(theirs, 2)
    time.sleep(0.05)
    if signal.value:
        return FAILED, "a stream ran past its wait for a signal"
    signal.set_on(ours, 1)
    signal.wait(2, _PATIENCE / 3)
    return PASSED, None


def _time_a_turn(pair: _Pair, found: Json) -> _Outcome:
    (first, firsts), (second, seconds) = pair.side(0), pair.side(1)
    there, back, itself = (f"xipc-doctor-{secrets.token_hex(8)}" for _ in range(3))
    together = first.run(time_turns, firsts, itself, itself, True, _PATIENCE)
    second.begin(time_turns, seconds, back, there, False, _PATIENCE)
    apart = first.run(time_turns, firsts, there, back, True, _PATIENCE)
    second.result()
    found["turn"] = {"apart": apart, "together": together}
    return PASSED, (
        f"{apart * 1e6:,.0f} µs with a kernel in each of two processes, and {together * 1e6:,.0f} "
        "µs with both in one"
    )


def _in_a_peer(pair: _Pair, trial: Callable[[xipc.Device], _Outcome]) -> _Outcome:
    peer, dev = pair.side(0)
    peer.patience = _COMPILING
    outcome: _Outcome = peer.run(trial, dev)
    return outcome


def _try_the_kernel(dev: xipc.Device) -> _Outcome:
    driver = context_in(dev).driver
    if driver.load_batch_copy() and driver.batch_moves:
        check_against_the_cpu(driver, driver.batch_move, 1000, operator.call)
        return PASSED, None
    return (PLAIN_COPIES, driver.why_no_batch_copy) if driver.why_no_batch_copy else ("", None)


def _import_frameworks(dev: xipc.Device) -> _Outcome:
    driver, notes = context_in(dev).driver, []
    if type(driver).framework_conflict is Driver.framework_conflict:
        return "", None
    for name in filter(importlib.util.find_spec, ("torch", "cupy")):
        try:
            importlib.import_module(name)
        except Exception as error:
            notes.append(f"{name} cannot be imported ({_cause(error)})")
    conflict = driver.framework_conflict()
    return (FAILED, conflict) if conflict else (PASSED, "; ".join(notes) or None)
