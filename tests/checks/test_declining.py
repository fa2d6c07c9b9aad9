"""Only the subject's own code declines a scenario. A crash is an error."""

import dataclasses

import pytest
import torch

from losscheck import check_decoder, check_sampler, check_verifier, reference
from losscheck.checks import sampler
from losscheck.checks.harness.calls import Input
from losscheck.checks.harness.plan import carry_out
from losscheck.checks.harness.run import Scenario
from losscheck.plugin.parametrize import checks_by_id
from tests.checks import subjects

TWO = ["all[plain]", "all[temperature]"]


def when_heated(mistake):
    def sample(logits, temperature):
        if temperature != 1:
            mistake(logits)
        return reference.sample(logits, temperature)

    return sample


def reraised(logits):
    try:
        return logits & logits
    except NotImplementedError:
        raise


def declines(logits):
    raise NotImplementedError("one temperature")


@pytest.mark.parametrize("mistake", [lambda x: x & x, torch.nn.Module(), reraised])
def test_a_librarys_not_implemented_error_is_a_crash(mistake):
    subject = when_heated(mistake)
    report = check_sampler(subject, only=TWO)
    assert (report.verdict, report.findings[-1].scenario) == ("error", "temperature")
    (check,) = checks_by_id(subject, only=TWO[1]).values()
    with pytest.raises(AssertionError, match="raised NotImplementedError"):
        check()


def test_a_helper_of_the_subjects_may_decline():
    report = check_sampler(when_heated(declines), only=TWO)
    assert report.verdict == "pass"
    assert "one temperature" in report.coverage[1].declined
    assert "settings: none" in str(report)


def test_an_error_shows_the_subjects_own_traceback():
    message = check_sampler(when_heated(reraised), only=TWO[1]).findings[0].message
    frames = [line.split()[-1] for line in message.splitlines() if line.startswith("  File")]
    assert frames == ["sample", "reraised"]
    assert "return logits & logits" in message


def never_rejects(target_fn, draft_fn, prompt, max_new_tokens, temperature):
    ids = list(prompt)
    for _ in range(max_new_tokens):
        p, q = (subjects.process(f(ids)[-1], temperature) for f in (target_fn, draft_fn))
        ids.append(int(torch.multinomial(q, 1)))
        if torch.rand(()) * q[ids[-1]] >= p[ids[-1]]:
            raise NotImplementedError("the residual")
    return ids[len(prompt) :]


def test_declining_by_chance_is_a_crash():
    report = check_decoder(never_rejects, only=["all[identical draft]", "all[temperature]", *TWO])
    assert report.verdict == "error"
    assert "It had answered such an input" in str(report)


def test_declining_every_rejection_is_not_a_pass():
    def verify(draft_tokens, target_probs, draft_probs):
        if not torch.equal(target_probs[:, :-1], draft_probs):
            raise NotImplementedError
        return reference.verify(draft_tokens, target_probs, draft_probs)

    assert check_verifier(verify, only=["all[plain]", "all[p equals q]"]).verdict == "inconclusive"
    assert check_decoder(never_rejects, only="all[greedy]").verdict == "inconclusive"


@pytest.mark.parametrize(("leak", "verdict"), [(0.0, "pass"), (0.5, "fail")])
def test_the_inputs_that_are_not_declined_are_judged(leak, verdict):
    def decode(target_fn, draft_fn, prompt, max_new_tokens, num_draft_tokens, temperature):
        if num_draft_tokens > 3:
            raise NotImplementedError("at most three")
        return subjects.loop(
            target_fn, draft_fn, prompt, max_new_tokens, leak=leak, temperature=temperature
        )

    report = check_decoder(decode, only="all[greedy]")
    assert report.verdict == verdict
    assert "max_new_tokens=24, num_draft_tokens=1 to 3" in report.findings[0].message
    assert report.coverage[0].longest_output == 24
    assert any("on some inputs" in line and "at most three" in line for line in report.untested)


def with_a_long_scenario(subject, positions, **options):
    plan = sampler.plan(subject, only=["all[plain]", "all[two tokens]"], **options)

    def run(run):
        run.calls.make(plan.subject, {"logits": None}, lambda: "It", Input("long", 1, positions))
        yield run.finding("support", "fail", "A wrong token.")

    long = Scenario("two tokens", ("support",), run)
    return dataclasses.replace(plan, scenarios=[plan.scenarios[0], long])


@pytest.mark.parametrize(("positions", "verdict"), [(512, "error"), (513, "pass")])
def test_a_crash_beyond_512_positions_is_only_a_note(positions, verdict):
    report = carry_out(with_a_long_scenario(lambda logits: reference.sample(logits), positions))
    assert report.verdict == verdict
    assert any("512 positions" in note for note in report.notes) == (verdict == "pass")


def test_wrong_tokens_beyond_512_positions_fail():
    def sample(logits):
        return logits if logits is None else reference.sample(logits)

    assert carry_out(with_a_long_scenario(sample, 513)).verdict == "fail"
