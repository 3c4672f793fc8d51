"""The lease rules, against a simple model, with every order of events that Hypothesis finds."""

import itertools
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    initialize,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

import xipc
from gpu_tensors import is_gone, new_tensor, read
from standins import imitation
from test_export_table import import_in_c
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import eventually, filled

NAMES = st.sampled_from(["a", "b"])
SIDES = st.integers(0, 1)


@dataclass(eq=False)
class Export:
    data: bytes
    handle: str
    block: object
    name: str | None
    once: bool
    revoked: bool = False
    imported: bool = False
    imports: set = field(default_factory=set)

    @property
    def wanted(self):
        return not self.revoked or bool(self.imports)


@dataclass(eq=False)
class Import:
    export: Export
    side: int
    buffer: object


class Leases(RuleBasedStateMachine):
    """This process exports, and two others import, pass on, let go and die."""

    exports, imports = Bundle("exports"), Bundle("imports")

    def __init__(self, spawn, sides, routes):
        super().__init__()
        self.spawn = spawn
        self.dev, self.sides, self.routes, self.all = self.open(), sides, routes, []

    def open(self):
        return xipc.open("host")

    def offer(self, data, name, once, mapped_by):
        """The handle, and a function that gives `None` once the memory is let go."""
        with filled(self.dev, data) as buffer:
            for side in mapped_by:  # the mapping lingers, so the next import is in the table
                self.sides[side].dev.import_(self.dev.export(buffer, once=True)).close()
            return self.dev.export(buffer, name, once=once), weakref.ref(buffer._storage.block)

    def fetch(self, side, target):
        buffer = side.dev.import_(target)
        self.routes["table" if side.run(is_from_the_table, buffer) else "socket"] += 1
        return buffer

    def read(self, held):
        return held.buffer.read()

    def let_go(self, held):
        held.buffer.close()

    @initialize(target=exports)
    def first(self):
        return self.export(None, False, ())

    @rule(target=exports, name=st.none() | NAMES, once=st.booleans(), mapped_by=st.sets(SIDES))
    def export(self, name, once, mapped_by):
        data = str(len(self.all)).encode()
        handle, block = self.offer(data, name, once, mapped_by)
        if name is not None and (replaced := self.named(name)):
            replaced.revoked = True
        self.all.append(Export(data, handle, block, name, once))
        return self.all[-1]

    def named(self, name):
        return next((e for e in self.all if e.name == name and not e.revoked), None)

    def hold(self, export, side, target):
        export.imports.add(made := Import(export, side, self.fetch(self.sides[side], target)))
        return made

    def take(self, export, side, target):
        made = self.hold(export, side, target)
        export.imported = True
        if export.once:
            export.revoked = True
            # The importer's commit is on its way, and a later rule may replace or revoke.
            eventually(lambda: self.is_stale(export), "the one import has used it up")
        return made

    def is_stale(self, export):
        return outcome_of(self.dev.import_, export.handle) is xipc.StaleHandleError

    @rule(target=imports, export=exports, side=SIDES)
    def import_by_handle(self, export, side):
        if not export.revoked:
            return self.take(export, side, export.handle)
        with pytest.raises(xipc.StaleHandleError):
            self.fetch(self.sides[side], export.handle)
        return multiple()

    @rule(target=imports, name=NAMES, side=SIDES)
    def import_by_name(self, name, side):
        if export := self.named(name):
            return self.take(export, side, name)
        with pytest.raises(xipc.WaitTimeoutError):
            self.sides[side].dev.import_(name, timeout=0)
        return multiple()

    @rule(target=imports, held=imports, side=SIDES)
    def pass_on(self, held, side):
        if held not in held.export.imports:
            return multiple()
        forwarder = self.sides[held.side].dev
        made = self.hold(held.export, side, onward := forwarder.export(held.buffer))
        forwarder.revoke(onward)
        return made

    @rule(held=consumes(imports))
    def close(self, held):
        if held in held.export.imports:
            self.let_go(held)
            held.export.imports.remove(held)

    @rule(export=exports)
    def revoke(self, export):
        self.dev.revoke(export.handle)
        export.revoked = True

    @rule(side=SIDES, really=st.integers(0, 3))
    def kill(self, side, really):
        if really == 3:  # a new process is slow to start
            self.sides[side].close()
            self.sides[side] = self.spawn()
            for export in self.all:
                export.imports = {held for held in export.imports if held.side != side}

    @invariant()
    def memory_lives_exactly_while_it_is_wanted(self):
        for export in self.all:
            if export.wanted:
                assert export.block() is not None
            else:
                eventually(lambda export=export: export.block() is None, "it is freed")

    @invariant()
    def imports_keep_their_bytes(self):
        for export in self.all:
            assert all(self.read(held) == export.data for held in export.imports)

    @invariant()
    def released_means_that_nobody_holds_it(self):
        for export in self.all:
            if export.imports or not (export.imported or export.revoked):
                assert outcome_of(self.dev.wait_released, export.handle, 0) is xipc.WaitTimeoutError
            else:
                self.dev.wait_released(export.handle, DEADLINE / 4)

    def teardown(self):
        for held in itertools.chain(*(export.imports for export in self.all)):
            self.let_go(held)
        self.dev.close()


class TensorLeases(Leases):
    """The same with GPU tensors, which C exports and imports. The exporter is a peer too."""

    def __init__(self, owner, spawn, sides, routes):
        self.owner = owner
        super().__init__(spawn, sides, routes)
        self.pool = owner.run(new_tensor, bytes(4096))
        self.primer, self.handles = self.dev.export(self.pool), set()

    def open(self):
        return self.owner.run(xipc.open, "cuda")

    def offer(self, data, name, once, mapped_by):
        part = self.pool[16 * len(self.all) :]
        handle, storage = self.owner.run(export_a_part, self.dev, part, data, name, once)
        self.handles.add(handle)
        return handle, lambda: None if self.owner.run(is_gone, storage) else storage

    def fetch(self, side, target):
        revoked = any(export.revoked for export in self.all if export.handle == target)
        if target in self.handles and not revoked:
            self.routes["C"] += 1
            return side.run(import_in_c, side.dev, self.primer, target)
        self.routes["Python"] += 1
        return side.dev.import_(target, "torch")

    def read(self, held):
        return self.sides[held.side].run(read, held.buffer)

    def let_go(self, held):
        held.buffer = None
        self.sides[held.side].collect()


def export_a_part(dev, part, data, name, once):
    import torch

    storage = torch.Storage(part.ptr, lambda: None)
    tensor = torch.Tensor(storage, part.ptr, [len(data)]).write(data)
    assert tensor.read() == data
    return dev.export(tensor, name, once=once), weakref.ref(storage)


def is_from_the_table(buffer):
    return buffer._storage.lease.claimed is not None


def outcome_of(call, *args):
    try:
        call(*args)
    except xipc.XipcError as error:
        return type(error)


def test_leases_follow_the_model(spawn):
    sides, routes = [spawn(), spawn()], Counter()
    sized = settings(max_examples=settings().max_examples // 5, stateful_step_count=30)
    run_state_machine_as_test(lambda: Leases(spawn, sides, routes), settings=sized)
    assert routes["table"]
    assert routes["socket"]


def test_leases_that_c_takes_follow_the_model(spawn):
    start = partial(spawn, "cuda", **imitation())
    owner, sides, routes = start(), [start(), start()], Counter()
    sized = settings(max_examples=settings().max_examples // 10, stateful_step_count=30)
    run_state_machine_as_test(lambda: TensorLeases(owner, start, sides, routes), settings=sized)
    assert routes["C"]
    assert routes["Python"]
