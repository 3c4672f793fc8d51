import re

import pytest

from standins import ROOT

EXAMPLES = ROOT / "examples"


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


def test_every_request_is_answered_although_a_worker_is_killed(python, need_model):
    need_model("sentence-transformers/all-MiniLM-L6-v2")
    result = python(EXAMPLES / "model_server.py", timeout=400, HF_HUB_DISABLE_PROGRESS_BARS="1")
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(
        r"\d+0 answers, \d redelivered after the kill, and 0 wrong\n", result.stdout
    )
    assert re.search(r"queue 'embed': member \d, process \d+, has died", result.stderr)
