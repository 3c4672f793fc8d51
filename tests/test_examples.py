import re
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        (
            "weight_sync",
            "killed and restarted a worker at version 4\n"
            r"\d+ outputs from 8 versions, and 0 match no whole version\n",
        ),
        ("frame_pipeline", r"[1-9]\d* frames seen, \d+ dropped, 0 torn\n"),
        ("kv_cache_sidecar", "8 blocks offloaded, all right\n"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_an_example_runs(python, example, printed):
    result = python(EXAMPLES / f"{example}.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert re.fullmatch(printed, result.stdout)
