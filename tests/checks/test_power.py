"""A batched subject that cannot be enumerated gets enough rows to show a bias of 0.005."""

import functools
import sys
import threading

import numpy as np
import pytest
import torch

from losscheck import check_sampler, check_verifier, reference
from losscheck.checks.harness import counting, power
from losscheck.faults.kernels import tilted_sampler, tilted_verifier
from losscheck.stats.sequential import Tally, decide, further_looks, look_sizes, samples_to_refute

PLAIN = "all[plain]"
KINDS = pytest.mark.parametrize(
    ("check", "tilted"), [(check_verifier, tilted_verifier), (check_sampler, tilted_sampler)]
)


def counted(subject, sizes):
    @functools.wraps(subject)
    def wrapper(**arguments):
        result = subject(**arguments)
        sizes.append(len(result))
        return result

    return wrapper


@KINDS
def test_the_bias_is_found_by_default_and_the_correct_twin_passes(check, tilted):
    failed = check(tilted(0.005), only=PLAIN).findings[0]
    assert (failed.verdict, failed.method) == ("fail", "sample")
    assert "not_enumerable" in failed.details
    passed = check(tilted(0), only=PLAIN)
    passed.assert_passed()
    assert passed.findings[0].details["bound"] < 0.005


@KINDS
def test_a_pass_needs_only_the_resolution_and_the_budget_is_never_exceeded(check, tilted):
    sizes = []
    report = check(counted(tilted(0), sizes), only=PLAIN, method="sample", max_samples=30_000)
    report.assert_passed()
    assert sum(sizes) == report.findings[0].details["samples"] == 30_000


@KINDS
def test_a_gross_fault_ends_as_soon_as_ever(check, tilted):
    assert check(tilted(0.09), only=PLAIN).findings[0].details["samples"] <= 20_000


@pytest.mark.parametrize("bias", [power.CPU_BIAS, power.GPU_BIAS])
def test_the_planned_samples_have_their_power(bias):
    """For the hardest bias, on simulated counts. At a power of 0.99, 4 misses in 40 are 1e-3."""
    rng, p, alpha = np.random.default_rng(0), np.full(32, 1 / 32), 2e-8
    further = samples_to_refute(len(p), bias, 1, alpha, power.POWER)
    sizes = further_looks(look_sizes(20_000, None), 20_000, further, None)

    def verdict(true):
        counts = np.zeros(len(p), int)

        def tallies_at(size):
            counts[:] += rng.multinomial(size - counts.sum(), true)
            return {"": [Tally("tokens", counts.copy(), p, 1e-5, bounds=True)]}

        return decide(tallies_at, sizes, further, alpha, 0.05).verdict

    tilted = p * np.resize([1 + 2 * bias, 1 - 2 * bias], len(p))
    assert [verdict(tilted) for _ in range(40)].count("fail") > 36
    assert {verdict(p) for _ in range(40)} == {"pass"}


def row_by_row(logits):
    points = torch.rand(len(logits), dtype=torch.float64).tolist()
    rows = logits.double().softmax(-1).cumsum(-1)[:, :-1].tolist()
    return torch.tensor(
        [sum(edge <= u for edge in row) for row, u in zip(rows, points, strict=True)]
    )


def row_by_row_in_a_thread(logits):
    results = []
    thread = threading.Thread(target=lambda: results.append(row_by_row(logits)))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("subject", [row_by_row, row_by_row_in_a_thread])
def test_a_loop_over_the_rows_gets_only_what_a_pass_needs(subject):
    sizes, tracers = [], (sys.gettrace(), threading.gettrace())
    report = check_sampler(counted(subject, sizes), only=PLAIN, method="sample")
    report.assert_passed()
    assert sum(sizes) < 30_000
    assert power.LOOPS in report.notes
    assert tracers == (sys.gettrace(), threading.gettrace())


def test_an_unbatched_verifier_gets_only_what_a_pass_needs():
    def verify(draft_tokens, draft_probs, target_probs):
        return reference.verify(draft_tokens[None], target_probs[None], draft_probs[None])[0]

    options = {"batched": False, "method": "sample", "resolution": 0.2}
    report = check_verifier(verify, only="all[zipf]", **options)
    report.assert_passed()
    assert report.findings[0].details["samples"] < 1000


def test_large_batches_shrink_for_a_subject_that_cannot_take_them(monkeypatch):
    monkeypatch.setattr(counting, "most_rows_per_call", lambda run, elements: 2**18)  # as on a GPU

    def sample(logits):
        if len(logits) > 65_535:
            raise RuntimeError("invalid configuration argument")
        return reference.sample(logits)

    sizes = []
    report = check_sampler(counted(sample, sizes), only="all[two tokens]", method="sample")
    report.assert_passed()
    assert 4096 < max(sizes) <= 65_535
    assert sum(sizes) > report.findings[0].details["samples"] > 500_000
    assert any("RuntimeError" in note for note in report.notes)


def going_wrong(first, every, wrong):
    """A sampler that calls `wrong` on the result of call `first`, and of `every` later one."""
    calls = []

    def sample(logits, top_k):
        calls.append(None)
        tokens = reference.sample(logits, top_k=top_k)
        return wrong(tokens) if len(calls) in range(first, 10**9, every) else tokens

    return sample


def one_masked_token(tokens):
    tokens[0] = 1  # the least likely
    return tokens


@pytest.mark.parametrize(
    ("wrong", "verdict"), [(one_masked_token, "fail"), (lambda tokens: tokens[2**40], "error")]
)
def test_a_rare_accident_counts_by_its_rate(wrong, verdict):
    """The ends of a float32 uniform come up among millions of rows, and only `extremes` asks."""
    check = functools.partial(check_sampler, only="all[top_k]", method="sample")
    once = check(going_wrong(200, 10**6, wrong))
    assert once.verdict == "pass"
    assert "within the tolerance" in str(once.to_dict())
    assert check(going_wrong(200, 10**6, wrong), tolerance=0).verdict == verdict
    assert check(going_wrong(20, 5, wrong)).verdict == verdict  # 5e-5 a row
