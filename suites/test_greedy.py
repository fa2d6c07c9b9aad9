"""Greedy speculative decoding equals plain decoding, and every difference is explained.

No share of mismatches is allowed. In float32 there may be none but exact ties; in half precision
each must be a tie or rounding, and every token to the end of both outputs must be too.
"""

import functools

import pytest
import torch

from losscheck import Report, Settings, reference
from losscheck.faults import greedy
from losscheck.judges.greedy.compare import compare
from losscheck.judges.greedy.scorer import GreedyScorer
from losscheck.judges.rounding import Precision
from losscheck.models.devices import resolve_device, resolve_dtype
from losscheck.models.loading import ModelCopies, encode_prompt
from losscheck.models.toy import toy_model
from losscheck.subjects.local import open_local
from losscheck.subjects.prompts import built_in_prompts
from losscheck.subjects.source import Request

DTYPES = ["float32", "float16", "bfloat16"]
TOY_VOCABULARY = 64
TOY_PROMPTS = [[(7 * row + 3 * i) % TOY_VOCABULARY for i in range(1 + row)] for row in range(8)]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Rig:
    """A target, its draft and prompts of unequal lengths. Each output is scored only once."""

    def __init__(self, model, draft, prompts):
        self.model, self.draft, self.prompts = model, draft, prompts
        self.scorer = GreedyScorer(model)

    def run(self, subject, dtype, count, budget, batch_size):
        source = open_local(
            subject, self.model, draft=self.draft, dtype=dtype, batch_size=batch_size
        )
        requests = [Request(ids, Settings(temperature=0), budget) for ids in self.prompts[:count]]
        generations = list(source.generate(requests))
        assert source.speculation_ran() is not False
        return generations

    def report(self, baseline, candidate, dtype):
        pairs = list(zip(baseline, candidate, strict=False))
        judgement = compare(pairs, self.scorer, Precision(resolve_dtype(dtype)))
        return Report(kind="diagnose", subject=f"{self.model.name} in {dtype}", **vars(judgement))


@functools.cache
def toy(device, tied=False):
    model, draft = (
        ModelCopies.of(toy_model(TOY_VOCABULARY, noise=noise, tied=tied, device=device), name="toy")
        for noise in (0.0, 0.4)
    )
    if tied:  # high enough that the two tied tokens often lead
        for pair in (model, draft):
            pair.precise.lm_head.weight[1:3] *= 2
    return Rig(model, draft, TOY_PROMPTS)


@pytest.fixture
def device(losscheck_check):
    return resolve_device(losscheck_check.options["device"])


def assert_explained(report, dtype, losscheck_check):
    losscheck_check.record(report)
    report.assert_passed()
    allowed = {"tie"} if dtype == "float32" else {"tie", "rounding"}
    assert {divergence.cause for divergence in report.divergences} <= allowed


@pytest.mark.parametrize("batch_size", [1, 2, 8])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_toy_model(tied, dtype, batch_size, device, losscheck_check):
    rig, count = toy(device, tied), max(2, batch_size)
    plain = rig.run("plain", dtype, count, 24, count)
    report = rig.report(plain, rig.run("reference", dtype, count, 24, batch_size), dtype)
    assert_explained(report, dtype, losscheck_check)


@pytest.mark.parametrize("dtype", DTYPES)
def test_either_side_of_a_planted_tie_is_right(dtype, device, losscheck_check):
    def last_of_equals(x, p, *rest):
        order = torch.arange(p.shape[-1], device=p.device)
        return reference.verify(x, (p == p.amax(-1, keepdim=True)) * (1.0 + order), *rest)

    rig = toy(device, tied=True)
    other = functools.partial(reference.decode_batch, steps=reference.Steps(verify=last_of_equals))
    report = rig.report(*(rig.run(subject, dtype, 8, 24, 8) for subject in ("plain", other)), dtype)
    assert_explained(report, dtype, losscheck_check)
    assert (1, 2, "tie") in {
        (one.baseline_token, one.candidate_token, one.cause) for one in report.divergences
    }


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fault", ["stale_cache", "position_off_by_one", "unverified_draft", "lenient_verifier"]
)
def test_planted_faults_fail(fault, dtype, device):
    rig = toy(device)
    runs = (rig.run(subject, dtype, 8, 24, 8) for subject in ("plain", getattr(greedy, fault)))
    verdicts = {finding.scenario: finding.verdict for finding in rig.report(*runs, dtype).findings}
    assert (verdicts["baseline"], verdicts["candidate"]) == ("pass", "fail")


@pytest.mark.parametrize(("name", "draft"), [("gpt2", "distilgpt2"), (SMOL, None)])
def test_real_model(name, draft, device, losscheck_check):
    """One test for each model, so that it is loaded once. Outputs are short, to suit a CPU."""
    model = ModelCopies(name, device)
    prompts = [
        encode_prompt(model.tokenizer, text)[: 3 + row % 4]
        for row, text in enumerate(built_in_prompts(chat=True))
    ]
    rig = Rig(model, draft and ModelCopies(draft, device), prompts)
    budget = 6 if device.type == "cpu" else 64
    for dtype in DTYPES:
        plain = rig.run("plain", dtype, 8, budget, 8)
        for size in (1, 2, 8):
            report = rig.report(plain, rig.run("reference", dtype, size, budget, size), dtype)
            assert_explained(report, dtype, losscheck_check)
