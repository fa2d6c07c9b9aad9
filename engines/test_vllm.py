"""vLLM's own kernels and classes. engines/vllm.sh installs them and runs this."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.v1.metrics.reader import Counter

from losscheck import Settings, UsageError, check_ranks, check_verifier
from losscheck.judges.judge import SampledJudge
from losscheck.subjects import vllm_kernels
from losscheck.subjects.source import Request
from losscheck.subjects.sources import open_source
from losscheck.subjects.vllm_offline import OfflineVllm

# The interpreter verifies a few dozen rows a second, which is enough to find only gross faults.
BUDGET = {} if torch.cuda.is_available() else {"only": ["all[plain]"], "max_samples": 150}
TINY = {} if torch.cuda.is_available() else {"only": ["all[ragged]"], "max_samples": 40}
GREEDY = {} if torch.cuda.is_available() else {"only": ["all[ties]"], "max_samples": 40}

KERNELS = [
    pytest.param(vllm_kernels.verify, "draft_logits", id="current"),
    pytest.param(
        vllm_kernels.verify_legacy,
        "draft_probs",
        id="legacy",
        marks=pytest.mark.skipif(
            not find_spec("vllm.v1.sample.rejection_sampler"), reason="gone from this release"
        ),
    ),
]


def assert_not_failed(report):
    assert report.findings and report.verdict in ("pass", "inconclusive"), str(report)


@pytest.mark.parametrize(("verify", "q"), KERNELS)
def test_the_standard_sampler_is_not_failed(verify, q):
    assert_not_failed(check_verifier(verify, **BUDGET))
    assert_not_failed(check_verifier(verify, **TINY))
    assert_not_failed(check_verifier(partial(verify, **{q: None}), **TINY))
    assert_not_failed(check_verifier(verify, greedy=True, **GREEDY))


@pytest.mark.parametrize(("verify", "q"), KERNELS)
def test_synthetic_acceptance_fails(verify, q):
    report = check_verifier(partial(verify, synthetic_rate=0.9), **BUDGET)
    assert report.verdict == "fail", str(report)


def test_the_rank_kernel_counts_at_least():
    report = check_ranks(vllm_kernels.rank)
    report.assert_passed()
    assert report.findings[-1].details["conventions"] == [">=, from 1"]


def test_a_tied_rank_depends_on_how_many_alternatives_are_asked_for():
    one, three = (partial(vllm_kernels.reported_rank, alternatives=count) for count in (1, 3))
    assert check_ranks(one, three, only="ranks[no ties]").verdict == "pass"
    assert check_ranks(one, three, only="ranks[planted ties]").verdict == "fail"


class StandIn:
    """An `LLM` that answers with vLLM's own classes."""

    llm_engine = None

    def generate(self, prompts, parameters, use_tqdm):
        self.parameters = parameters
        entries = [{7: Logprob(-2.0, 3), 1: Logprob(-0.5, 1)}, {2: Logprob(-0.1, 1)}]
        completion = CompletionOutput(0, "ab", [7, 2], -2.1, entries, finish_reason="stop")
        echoed = [None, {5: Logprob(-3.0, 9)}]
        return [
            RequestOutput("0", None, each["prompt_token_ids"], echoed, [completion], True)
            for each in prompts
        ]

    def get_metrics(self):
        return [Counter("vllm:spec_decode_num_draft_tokens", {}, 0)]


def test_the_offline_source_speaks_vllms_classes():
    llm = StandIn()
    settings = Settings(temperature=0.7, top_k=5, eos_token_ids=[2], logit_bias={3: 1.0})
    request = Request([4, 5], settings, 8, seed=11, top_logprobs=1, prompt_logprobs=True)
    lines = list(replace(open_source(llm), batch_size=2).generate([request] * 3))

    sent = llm.parameters[0]
    assert (sent.temperature, sent.top_k, sent.seed, sent.stop_token_ids) == (0.7, 5, 11, [2])
    assert len(lines) == 3 and Settings.from_mapping(lines[0].settings) == settings
    assert (lines[0].logprobs, lines[0].ranks) == ([-2.0, -0.1], [3, 1])
    assert lines[0].prompt_logprobs == [None, -3.0]
    judge = SampledJudge()
    judge.add(lines)
    assert {f.verdict for f in judge.findings() if f.check in ("logprobs", "ranks")} == {"pass"}


def test_the_offline_source_knows_whether_speculation_ran():
    assert OfflineVllm(StandIn()).speculation_ran() is False
    assert OfflineVllm(SimpleNamespace(get_metrics=list)).speculation_ran() is None


def test_stop_sequences_are_refused():
    request = Request([4], Settings(stop_sequences=[[1, 2]]), 8)
    with pytest.raises(UsageError, match="sequences of ids"):
        list(OfflineVllm(StandIn()).generate([request]))
