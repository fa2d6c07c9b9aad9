"""Code under torch's modes and transforms is followed or refused, and never blamed for it."""

import pytest
import torch

from losscheck import NotEnumerable, check_sampler, check_verifier, exact_distribution, reference

P = torch.tensor([0.2, 0.5, 0.3])
SCENARIOS = ["all[plain]", "all[extremes]"]


def race(p: torch.Tensor):
    return (p / -torch.rand_like(p).log()).argmax(-1)


def with_gradient(p):
    def loss(row):
        return row.sum(), race(row)

    return torch.func.grad(loss, has_aux=True)(p)[1]


WRAPPED = {
    "inference_mode": lambda: torch.inference_mode()(race),
    "vmap": lambda: torch.vmap(race, randomness="different"),
    "grad": lambda: with_gradient,
    "functionalize": lambda: torch.func.functionalize(race),
    "script": lambda: torch.jit.script(race),
    "compile": lambda: torch.compile(race, backend="eager", fullgraph=True, dynamic=True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_sampler_gets_the_verdict_of_a_bare_one(name):
    draw = WRAPPED[name]()
    correct = check_sampler(lambda logits: draw(logits.softmax(-1)), only=SCENARIOS)
    assert correct.verdict == "pass", correct
    assert not any("raised" in f.message for f in correct.findings if f.verdict == "warning")
    assert correct.findings[0].method == (
        "exact" if name in ("inference_mode", "compile") else "sample"
    )
    too_hot = check_sampler(lambda logits: draw((logits / 1.3).softmax(-1)), only=SCENARIOS[0])
    assert too_hot.verdict == "fail"


def test_a_verifier_in_inference_mode_is_enumerated():
    report = check_verifier(torch.inference_mode()(reference.verify), only=SCENARIOS)
    assert (report.verdict, report.findings[0].method) == ("pass", "exact")


def test_an_exception_that_only_following_causes_is_a_refusal():
    def dislikes_modes():
        if torch.overrides.has_torch_function((P,)):
            raise NotImplementedError("no modes here")
        return int(torch.multinomial(P, 1))

    with pytest.raises(NotEnumerable, match="only while"):
        exact_distribution(dislikes_modes)


def test_a_crash_too_rare_to_sample_is_still_the_functions_own():
    def rarely():
        return [0][int(torch.rand(()) < 1e-5)]

    with pytest.raises(IndexError):
        exact_distribution(rarely)
