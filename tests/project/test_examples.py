import re

import pytest

from standins import ROOT

EXAMPLES = ROOT / "examples"
LOST_IN_HAND = re.compile(r"channel '\w+': the last 1 message.* lost with it\n")


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        (
            "weight_sync",
            "killed and restarted a worker at version 4\n"
            r"\d+ outputs from 8 versions, and 0 match no whole version\n",
        ),
        (
            "frame_pipeline",  # the killed cameras and recorder may each have had one in hand
            "killed and restarted 5 stages\n"
            r"\d{3,} frames of 3 sizes recorded, [0-3] missed, 0 torn\n"
            r"\d{2,} pairs, \d{2,} viewed\n",
        ),
        ("kv_cache_sidecar", "8 blocks offloaded, all right\n"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_an_example_runs(python, example, printed):
    result = python(EXAMPLES / f"{example}.py")
    assert (result.returncode, LOST_IN_HAND.sub("", result.stderr)) == (0, "")
    assert re.fullmatch(printed, result.stdout)


def test_every_request_is_answered_although_a_worker_and_the_owner_are_killed(python, need_model):
    need_model("sentence-transformers/all-MiniLM-L6-v2")
    result = python(EXAMPLES / "model_server.py", timeout=400)
    assert result.returncode == 0 and "leaked" not in result.stderr, result.stderr
    assert re.fullmatch(
        r"killed a worker, whose \d requests were redelivered, and the queue's owner\n"
        r"\d+0 answers, and 0 wrong\n",
        result.stdout,
    )
