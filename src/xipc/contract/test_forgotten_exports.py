"""An unnamed export revokes itself once it has been imported, and all of it has been dropped."""

import time
import weakref
from collections.abc import Callable
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer
from xipc.contract.probes import MOMENT, eventually, filled
from xipc.memory.window import storage_of
from xipc.runtime.reaper import IDLE


def watch(buffer: xipc.Buffer) -> Callable[[], object]:
    """Gives `None` once its memory has been let go."""
    return weakref.ref(storage_of(buffer).block)


def text_of(handle: str) -> str:
    """As another process has it, of which the exporter knows nothing."""
    return handle.encode().decode()


def test_an_export_lasts_while_any_part_of_it_is_held(dev: Device, peer: Peer) -> None:
    """They share one wait, which the last one's end shows to have been long enough."""
    cases = ["handle", "its text", "slice", "original", "signal", "import", "name", "ttl", "unused"]
    held, texts, memory = list[Any](), {}, {}
    for case in [*cases, "nothing"]:
        buffer, signal = filled(dev, b"payload"), dev.signal()
        options: Any = {"name": {"name": "x"}, "ttl": {"ttl": 3600}}.get(case, {})
        handle = dev.export(
            signal if case == "signal" else buffer, copy=case == "original", **options
        )
        texts[case], memory[case] = text_of(handle), watch(buffer)
        imported = None if case == "unused" else peer.dev.import_(handle)
        parts = {"handle": handle, "its text": f"{handle}", "slice": buffer[2:], "original": buffer}
        held.append({**parts, "signal": signal, "import": imported}.get(case))
    del buffer, signal, handle, imported, parts
    peer.collect()
    eventually(lambda: memory["nothing"]() is None, "the forgotten export is freed")
    time.sleep(IDLE / 2)
    with pytest.raises(xipc.StaleHandleError):
        peer.dev.import_(texts["nothing"])
    for case in cases:
        imported = peer.dev.import_(texts[case])
        assert imported.value == 0 if case == "signal" else imported.read() == b"payload", case
    del imported, held
    peer.collect()
    for text in texts.values():
        dev.wait_released(text, DEADLINE)
    dev.empty_cache()
    assert [case for case in cases if memory[case]()] == ["name", "ttl"]


def test_a_forgotten_export_lingers_for_the_next_importer(dev: Device, peer: Peer) -> None:
    their_import = peer.dev.import_
    text = text_of(dev.export(filled(dev, b"payload")))
    dev.import_(text).close()
    time.sleep(IDLE / 4 + MOMENT)
    assert their_import(text).read() == b"payload"


def test_a_loop_that_never_revokes_holds_only_its_latest_exports(dev: Device, peer: Peer) -> None:
    memory, most = [], 0
    for number in range(40):
        with dev.alloc(64 << 20) as buffer:
            buffer.write(bytes([number]))
            memory.append(watch(buffer))
            assert peer.dev.import_(dev.export(buffer)).read(0, 1) == bytes([number])
        most = max(most, sum(block() is not None for block in memory))
    assert most < 20
