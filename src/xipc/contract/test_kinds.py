"""What a backend declares is what it does."""

import ctypes
import re
from contextlib import suppress
from typing import Any

import pytest

import xipc
from xipc import Device
from xipc.contract.peer import DEADLINE, Peer, PeerDiedError
from xipc.contract.probes import driver_exports, filled, pattern

MIB = 1 << 20


def test_auto_is_exportable_and_holds_no_other_allocation(dev: Device) -> None:
    one, other = dev.alloc(100), dev.alloc(100)
    found = dev.inspect(one)
    assert dev.kinds[one.kind].exportable
    assert not found.base <= other.ptr < found.base + found.nbytes


def test_every_backend_has_pinned_memory_and_signals(dev: Device) -> None:
    assert dev.kinds["pinned"].exportable
    assert dev.kinds["signal"].exportable


def test_a_kind_allocates_and_keeps_its_bytes(dev: Device, kind: str) -> None:
    data = pattern(min(MIB + 3, dev.kinds[kind].max_nbytes or 2 * MIB))
    buffer = filled(dev, data, kind)
    assert (buffer.kind, buffer.nbytes, buffer.read()) == (kind, len(data), data)
    assert len(data) < 256 or buffer.ptr % 256 == 0


def test_inspect_finds_an_interior_pointer(dev: Device, kind: str) -> None:
    buffer, declared = dev.alloc(8, kind), dev.kinds[kind]
    found = dev.inspect(buffer.ptr + 5)
    assert (found.kind, found.base, found.offset, found.device) == (kind, buffer.ptr, 5, dev.index)
    assert found.nbytes >= 8
    assert found.exportable == declared.exportable == (found.reason is None)


def test_an_exportable_kind_is_one_memory_in_both_processes(
    dev: Device, peer: Peer, shared_kind: str
) -> None:
    buffer = filled(dev, pattern(3 * MIB + 1), shared_kind)
    imported = peer.dev.import_(str(dev.export(buffer)))
    assert (imported.kind, imported.read()) == (shared_kind, pattern(3 * MIB + 1))
    imported.write(b"from the importer", MIB)
    assert buffer.read(MIB, 17) == b"from the importer"
    buffer.write(b"!", 3 * MIB)
    assert imported.read(3 * MIB) == b"!"


def test_a_slice_keeps_its_offset(dev: Device, peer: Peer, shared_kind: str) -> None:
    data = pattern(4096)
    neighbour, buffer = filled(dev, bytes(4096), shared_kind), filled(dev, data, shared_kind)
    imported = peer.dev.import_(dev.export(buffer[1001:1101]))
    assert imported.read() == data[1001:1101]
    imported.write(b"x" * 100)
    assert buffer.read() == data[:1001] + b"x" * 100 + data[1101:]
    assert neighbour.read() == bytes(4096)


def test_an_import_in_the_same_process_is_an_alias(dev: Device, shared_kind: str) -> None:
    buffer = filled(dev, b"original", shared_kind)
    alias = dev.import_(dev.export(buffer[4:]))
    alias.write(b"ami!")
    assert (alias.ptr, buffer.read()) == (buffer.ptr + 4, b"origami!")


def test_other_kinds_are_refused_with_their_reason(dev: Device, private_kind: str) -> None:
    reason = dev.kinds[private_kind].reason
    assert reason
    with pytest.raises(xipc.NotExportableError, match=f"{re.escape(reason)}.*copy=None"):
        dev.export(dev.alloc(8, private_kind))


def test_what_is_declared_not_exportable_does_not_export(dev: Device, private_kind: str) -> None:
    assert not driver_exports(dev, private_kind)


def test_other_kinds_are_shared_as_copies(dev: Device, peer: Peer, private_kind: str) -> None:
    buffer = filled(dev, b"8 bytes!", private_kind)
    assert peer.dev.import_(dev.export(buffer, copy=None)).read() == b"8 bytes!"


def test_a_size_limit_is_refused_with_its_reason(dev: Device, limited_kind: str) -> None:
    declared = dev.kinds[limited_kind]
    assert declared.reason
    assert declared.max_nbytes
    with pytest.raises(ValueError, match=re.escape(declared.reason)):
        dev.alloc(declared.max_nbytes + 1, limited_kind)


def scribble(dev: Device, target: Any) -> None:
    """Write as a kernel would, past xipc's own checks."""
    source = filled(dev, b"scribble")
    if target.view(8, "uint8").__dlpack_device__()[0] == 1:
        ctypes.memmove(target.ptr, b"scribble", 8)
    else:
        dev._context.driver.copy(target.ptr, source.ptr, 8, 0)
        source.read()


@pytest.mark.usefixtures("may_kill")
def test_readonly_is_enforced_or_refused(dev: Device, peer: Peer, shared_kind: str) -> None:
    buffer = filled(dev, b"pristine", shared_kind)
    if not dev.kinds[shared_kind].enforces_readonly:
        with pytest.raises(xipc.NotExportableError, match="readonly"):
            dev.export(buffer, readonly=True)
        return
    imported = peer.dev.import_(dev.export(buffer, readonly=True))
    assert (imported.readonly, imported.read()) == (True, b"pristine")
    with pytest.raises(ValueError, match="read-only"):
        imported.write(b"x")
    with suppress(xipc.DriverError, PeerDiedError):
        peer.run(scribble, peer.dev, imported)
    assert buffer.read() == b"pristine"


def test_readonly_with_copying_allowed_uses_a_kind_that_enforces_it(
    dev: Device, peer: Peer
) -> None:
    if not any(kind.enforces_readonly for kind in dev.kinds.values()):
        pytest.skip("the backend declares no kind that enforces read-only")
    imported = peer.dev.import_(dev.export(filled(dev, b"pristine"), readonly=True, copy=None))
    assert (imported.readonly, imported.read()) == (True, b"pristine")
    assert dev.kinds[imported.kind].enforces_readonly


def test_only_a_growable_kind_grows(dev: Device, kind: str) -> None:
    buffer = filled(dev, b"8 bytes!", kind)
    if dev.kinds[kind].growable:
        buffer.grow(5 * MIB)
        assert (buffer.nbytes, buffer.read(0, 8)) == (5 * MIB, b"8 bytes!")
    else:
        with pytest.raises(ValueError, match="cannot grow"):
            buffer.grow(5 * MIB)


def test_growing_keeps_the_pointer_up_to_max_nbytes(dev: Device, growable_kind: str) -> None:
    buffer = dev.alloc(8, growable_kind, max_nbytes=8 * MIB)
    ptr, early = buffer.ptr, buffer[:]
    buffer.grow(8 * MIB)
    assert buffer.ptr == ptr
    buffer.grow(21 * MIB)
    buffer.write(b"no copy!")
    assert (early.ptr, early.read()) == (ptr, b"no copy!")


def test_a_grown_buffer_imports_as_one_range(dev: Device, peer: Peer, growable_kind: str) -> None:
    buffer = dev.alloc(MIB, growable_kind)
    early = peer.dev.import_(dev.export(buffer))
    for nbytes in (3 * MIB, 4 * MIB + 1, 9 * MIB + 7):
        buffer.grow(nbytes)
    buffer.write(data := pattern(9 * MIB + 7))
    assert peer.dev.import_(dev.export(buffer)).read() == data
    assert early.read() == data[:MIB]


def test_more_chunks_than_one_message_holds_fds(
    dev: Device, peer: Peer, growable_kind: str
) -> None:
    buffer = dev.alloc(1, growable_kind)
    step = dev.inspect(buffer).nbytes
    for chunks in range(1, 301):
        buffer.grow(chunks * step)
        buffer.write(chunks.to_bytes(2, "little"), chunks * step - 2)
    imported = peer.dev.import_(dev.export(buffer))
    marks = [imported.read(chunks * step - 2, 2) for chunks in range(1, 301)]
    assert marks == [chunks.to_bytes(2, "little") for chunks in range(1, 301)]


def test_a_lasting_kind_outlives_its_exporter(dev: Device, peer: Peer, lasting_kind: str) -> None:
    lost = dev.signal()
    handle = peer.dev.export(peer.run(filled, peer.dev, pattern(MIB), lasting_kind))
    imported = dev.import_(handle, on_lost=lambda error: lost.set(1))
    peer.kill()
    lost.wait(1, DEADLINE)
    assert imported.read() == pattern(MIB)


def test_the_backend_works_after_running_out_of_memory(dev: Device) -> None:
    with pytest.raises(xipc.DriverError, match="out of memory"):
        dev.alloc(1 << 43)
    assert filled(dev, b"still here").read() == b"still here"
