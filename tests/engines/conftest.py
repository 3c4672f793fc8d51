import re

import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XIPC_DIR", str(tmp_path / "xipc"))
    monkeypatch.setenv("XIPC_BACKEND", "host")
    return tmp_path / "xipc"


@pytest.fixture
def start(tmp_path):
    """Starts an engine. Its log is left in the test's folder, and its errors are shown."""
    engines = []

    def start(kind, *arguments, **env):
        engines.append(kind(*arguments, **env))
        return engines[-1]

    yield start
    for number, engine in enumerate(engines):
        engine.kill()
        (path := tmp_path / f"engine-{number}.log").write_text(engine.log())
        print(path, *re.findall(r".*(?:Error|xipc:).*", engine.log())[-12:], sep="\n")


@pytest.fixture
def tiny(tmp_path):
    from servers import save_tiny_model

    return save_tiny_model(tmp_path / "tiny")
