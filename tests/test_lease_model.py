"""The lease rules, against a simple model, with every order of events that Hypothesis finds."""

import itertools
import weakref
from dataclasses import dataclass, field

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
from xipc.contract.peer import DEADLINE, Peer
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

    def __init__(self, sides):
        super().__init__()
        self.dev, self.sides, self.all = xipc.open("host"), sides, []

    @initialize(target=exports)
    def first(self):
        return self.export(None, False)

    @rule(target=exports, name=st.none() | NAMES, once=st.booleans())
    def export(self, name, once):
        data = str(len(self.all)).encode()
        with filled(self.dev, data) as buffer:
            block = weakref.ref(buffer._storage.block)
            handle = self.dev.export(buffer, name, once=once)
        if name is not None and (replaced := self.named(name)):
            replaced.revoked = True
        self.all.append(Export(data, handle, block, name, once))
        return self.all[-1]

    def named(self, name):
        return next((e for e in self.all if e.name == name and not e.revoked), None)

    def hold(self, export, side, target):
        export.imports.add(made := Import(export, side, self.sides[side].dev.import_(target)))
        return made

    def take(self, export, side, target):
        made = self.hold(export, side, target)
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
            self.sides[side].dev.import_(export.handle)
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
            held.buffer.close()
            held.export.imports.remove(held)

    @rule(export=exports)
    def revoke(self, export):
        self.dev.revoke(export.handle)
        export.revoked = True

    @rule(side=SIDES, really=st.integers(0, 3))
    def kill(self, side, really):
        if really == 3:  # a new process is slow to start
            self.sides[side].close()
            self.sides[side] = Peer("host")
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
            assert all(held.buffer.read() == export.data for held in export.imports)

    @invariant()
    def released_means_that_nobody_holds_it(self):
        for export in self.all:
            if export.imports or (export.once and not export.revoked):
                assert outcome_of(self.dev.wait_released, export.handle, 0) is xipc.WaitTimeoutError
            else:
                self.dev.wait_released(export.handle, DEADLINE / 4)

    def teardown(self):
        for held in itertools.chain(*(export.imports for export in self.all)):
            held.buffer.close()
        self.dev.close()


def outcome_of(call, *args):
    try:
        call(*args)
    except xipc.XipcError as error:
        return type(error)


def test_leases_follow_the_model():
    sides = [Peer("host"), Peer("host")]
    sized = settings(max_examples=settings().max_examples // 5, stateful_step_count=30)
    try:
        run_state_machine_as_test(lambda: Leases(sides), settings=sized)
    finally:
        for side in sides:
            side.close()
