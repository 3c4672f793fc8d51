"""The contract's fixtures, and the size and seed of the run."""

import random
from collections.abc import Callable

import pytest

from xipc.contract.conftest import (
    dev,
    folder,
    lasting_memory,
    may_kill,
    peer,
    pytest_configure,
    spawn,
    third,
)
from xipc.stress.users import user, volume

__all__ = ["dev", "folder", "lasting_memory", "peer", "pytest_configure", "spawn", "third"]
__all__ += ["may_kill", "user", "volume"]


@pytest.fixture(autouse=True)
def kills(may_kill: None) -> None:
    """Any of these tests may end a peer with work in flight."""


@pytest.fixture
def long(request: pytest.FixtureRequest) -> bool:
    return bool(request.config.getoption("--xipc-long"))


@pytest.fixture
def chance(request: pytest.FixtureRequest) -> random.Random:
    return random.Random(f"{request.config.getoption('--xipc-seed')} {request.node.name}")


@pytest.fixture
def report(request: pytest.FixtureRequest) -> Callable[[str], None]:
    """Adds a line to the figures at the end of the run."""
    return lambda text: request.node.user_properties.append(("xipc", text))
