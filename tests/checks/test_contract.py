"""What every check promises about arguments, verdicts, seeds and errors."""

import random
import shlex
from functools import partial

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from losscheck import UsageError, check_decoder, check_sampler, check_verifier, reference
from losscheck.checks.kinds import scenario_labels
from losscheck.cli.main import app
from tests.checks import subjects

PLAIN = "all[plain]"


def verdicts(report):
    return {finding.check: finding.verdict for finding in report.findings}


def test_an_unknown_argument_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"'beam_width'.*target_fn.*top_k"):
        check_decoder(lambda target_fn, prompt, max_new_tokens, beam_width: [])


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0},
        {"method": "guess"},
        {"only": "speed"},
        {"only": "length[none]"},
        {"order": "mine"},
        {"dtype": "int4"},
        {"device": "cuda:99"},
        {"max_samples": 0},
        {"children": "top_k"},
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(UsageError):
        check_decoder(subjects.decode, **options)


def test_only_named_and_unbound_arguments_are_passed():
    seen = []

    def decode(target_fn, draft_fn, prompt, max_new_tokens, top_k, temperature, **rest):
        seen.append((top_k, rest))
        settings = {"top_k": top_k, "temperature": temperature}
        return subjects.loop(target_fn, draft_fn, prompt, max_new_tokens, **settings)

    report = check_decoder(partial(decode, top_k=2), only=["all[temperature]", "all[greedy]"])
    assert report.verdict == "pass"
    assert all(call == (2, {}) for call in seen)
    assert "top_p" in report.untested[0]
    assert "top_k" not in report.untested[0]


def test_every_pair_of_named_settings_meets_in_some_scenario():
    names = [
        "logit_bias",
        "repetition_penalty",
        "frequency_penalty",
        "min_new_tokens",
        "top_k",
        "min_p",
    ]
    groups = [set(label[4:-1].split("+")) for label in scenario_labels(reference.decode)]
    assert all({name} in groups for name in names)
    assert all(any({a, b} <= group for group in groups) for a in names for b in names)


@pytest.mark.parametrize("method", ["auto", "sample"])
def test_the_seed_fixes_the_report_and_the_global_generators_are_restored(method):
    def run(seed):
        report = check_verifier(
            reference.verify,
            seed=seed,
            method=method,
            only=[PLAIN, "all[search]", "all[five drafts]"],
        )
        return report.to_dict() | {"seconds": 0}

    before = random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()
    first = run(3)
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().tolist(),
    )
    assert first == run(3)
    assert first["findings"] != run(4)["findings"]


def test_the_replay_command_repeats_the_failure():
    finding = check_decoder(subjects.leaky, method="sample", seed=5, only=PLAIN).findings[0]
    assert finding.witness.observed != pytest.approx(finding.witness.expected, abs=0.03)
    program, *arguments = shlex.split(finding.replay)
    result = CliRunner().invoke(app, [*arguments, "--json", "-"])
    assert (program, result.exit_code) == ("losscheck", 1)
    assert finding.message.splitlines()[0] in result.stdout


def test_too_little_evidence_is_inconclusive():
    for options in ({"max_samples": 200}, {"resolution": 1e-5}):
        report = check_verifier(reference.verify, method="sample", only=PLAIN, **options)
        assert report.verdict == "inconclusive"
        assert "max_samples=" in report.findings[0].message
        with pytest.raises(AssertionError, match="INCONCLUSIVE"):
            report.assert_passed()


def test_a_finer_resolution_is_reached():
    report = check_verifier(reference.verify, method="sample", only=PLAIN, resolution=0.01)
    assert report.verdict == "pass"
    assert report.findings[0].details["bound"] <= 0.01


@pytest.mark.parametrize("method", ["exact", "sample"])
def test_a_bias_within_the_tolerance_passes(method):
    subject, options = (
        partial(subjects.leaky, leak=0.04),
        {"only": [PLAIN, "all[peaked]"], "method": method},
    )
    assert check_decoder(subject, tolerance=0.08, **options).verdict == "pass"
    assert check_decoder(subject, **options).verdict == "fail"


def test_a_subject_that_cannot_be_enumerated_is_sampled_and_says_so():
    def sample(logits):
        hidden = np.random.Generator(np.random.PCG64(random.SystemRandom().getrandbits(64)))
        return torch.from_numpy(logits.numpy() + hidden.gumbel(size=logits.shape)).argmax(-1)

    finding = check_sampler(sample, only=PLAIN).findings[0]
    assert (finding.verdict, finding.method) == ("pass", "sample")
    assert "cannot be enumerated" in finding.message
    assert check_sampler(sample, only=PLAIN, method="exact").verdict == "inconclusive"


def test_a_draft_that_is_never_called_is_inconclusive():
    def plain(target_fn, draft_fn, prompt, max_new_tokens):
        return subjects.loop(target_fn, target_fn, prompt, max_new_tokens)

    report = check_decoder(plain, only=PLAIN)
    assert report.verdict == "inconclusive"
    assert "never called" in str(report)


def test_an_overrun_fails_length_and_not_distribution():
    def decode(target_fn, draft_fn, prompt, max_new_tokens):
        return subjects.loop(target_fn, draft_fn, prompt, max_new_tokens + 1)

    report = check_decoder(decode, only=PLAIN)
    assert verdicts(report) == {"distribution": "pass", "support": "pass", "length": "fail"}


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (None, "NoneType"),
        ([0.5], "integer token ids"),
        ([[0, 1]], "flat list"),
        ([99], "99"),
        ([-1], "-1"),
        ("01", "str"),
    ],
)
def test_a_bad_result_names_the_call(result, words):
    report = check_decoder(lambda target_fn, prompt, max_new_tokens: result, only=PLAIN)
    assert report.verdict == "error"
    assert words in report.findings[0].message
    assert "max_new_tokens=3" in report.findings[0].message


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda out: out[:, :-1], "shape"),
        (lambda out: out.float(), "float32"),
        (lambda out: out + 7, "outside"),
        (lambda out: (out, out[0]), "tuple"),
    ],
)
def test_a_bad_tensor_names_the_call(change, words):
    def verify(draft_tokens, target_probs):
        return change(reference.verify(draft_tokens, target_probs))

    report = check_verifier(verify, only=PLAIN)
    assert report.verdict == "error"
    assert words in report.findings[0].message
    assert "draft_tokens=<int64" in report.findings[0].message


def test_changing_an_input_is_reported_and_harms_nothing():
    def sample(logits):
        return torch.multinomial(logits.sub_(logits.amax(-1, keepdim=True)).exp_(), 1)[:, 0]

    report = check_sampler(sample, only=[PLAIN, "all[many rows]"])
    assert report.verdict == "pass"
    assert "changed its argument 'logits' in place" in str(report)


def test_one_crash_or_refusal_loses_no_other_scenario():
    def sample(logits, top_k, top_p):
        if top_p < 1:
            raise NotImplementedError("no nucleus")
        if top_k:
            raise KeyError("boom")
        return torch.multinomial(logits.softmax(-1), 1)[:, 0]

    report = check_sampler(
        sample, only=[f"distribution[{name}]" for name in ("plain", "top_k", "top_p")]
    )
    assert [(f.scenario, f.verdict) for f in report.findings] == [
        ("plain", "pass"),
        ("top_k", "error"),
    ]
    assert "KeyError: 'boom' (test_contract.py:" in report.findings[1].message
    assert any("no nucleus" in line for line in report.untested)


def test_declining_every_distribution_is_not_a_pass():
    def decode(target_fn, draft_fn, prompt, max_new_tokens):
        if max_new_tokens != 16:
            raise NotImplementedError
        return subjects.decode(target_fn, draft_fn, prompt, max_new_tokens)

    report = check_decoder(decode)
    assert verdicts(report) == {"seeding": "pass", "distribution": "inconclusive"}


def test_a_subject_with_no_target_cannot_pass():
    report = check_decoder(lambda prompt, max_new_tokens: [0] * max_new_tokens)
    assert report.verdict == "error"
    assert "baseline=" in str(report)


def test_a_misspelt_argument_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean 'temperature'"):
        check_sampler(lambda logits, temprature: None)

    def sample(logits, topk=0, depth=3):
        return reference.sample(logits)

    (note,) = check_sampler(sample, only="distribution[plain]").notes
    assert "'topk' kept its default (did you mean 'top_k'?)" in note


def test_a_printed_pass_states_its_bound():
    report = check_sampler(reference.sample, only="distribution[plain]", method="sample")
    assert f"total variation is {report.findings[0].details['bound']:.3g}," in str(report)
