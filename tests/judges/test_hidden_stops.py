"""An output that leaves out its stop must end where the model would."""

import json

import pytest

from losscheck import audit
from losscheck.probes import write_probe
from losscheck.probes.tokens import EOS_ID, LETTER_IDS
from losscheck.reference.engine import serve
from losscheck.settings import Settings
from losscheck.subjects.server import Server
from losscheck.subjects.source import Request

BUDGET = 40


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_probe(tmp_path_factory.mktemp("probe")).paths["target"]


@pytest.fixture(scope="module", params=[0, 1])
def rows(request, target):
    """Honest outputs without their EOS, which only the prompts that start with ~ can reach."""
    settings = Settings(temperature=request.param)
    prompts = [[ord(first), letter] for first in "~a" for letter in LETTER_IDS]
    with serve(target) as url:
        asked = [Request(ids, settings, BUDGET, seed=n) for n, ids in enumerate(prompts)]
        lines = list(Server(url).generate(asked, concurrency=32))
    assert any(line.token_ids[-1] == EOS_ID for line in lines)
    return [
        {
            "prompt_token_ids": line.prompt_token_ids,
            "token_ids": [token for token in line.token_ids if token != EOS_ID],
            "finish_reason": line.finish_reason,
            "settings": {"temperature": request.param, "max_new_tokens": BUDGET},
        }
        for line in lines
    ]


def flaws(rows, target, folder):
    path = folder / "saved.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    findings = audit(path, model=target, dtype="float32").findings
    ends = [each for each in findings if each.check in ("length", "stopping")]
    return [(each.check, each.verdict) for each in ends if each.verdict != "pass"]


def test_an_eos_that_is_left_out_is_no_flaw(rows, target, tmp_path):
    assert flaws(rows, target, tmp_path) == []


@pytest.mark.parametrize("kept", [0, 2])
def test_a_stop_that_the_model_would_not_draw_forbids_a_pass(rows, target, tmp_path, kept):
    cut = [row | {"token_ids": row["token_ids"][:kept], "finish_reason": "stop"} for row in rows]
    assert flaws(rows[:-2] + cut[-2:], target, tmp_path) == [("stopping", "inconclusive")]


def test_a_failed_request_with_an_empty_output_did_not_end_early(rows, target, tmp_path):
    failed = rows[-1] | {"token_ids": [], "finish_reason": "length", "failure": "HTTP 500"}
    assert flaws([*rows, failed], target, tmp_path) == []
