"""The oracle and the checks, on mutants whose effect is known."""

import pytest

from benchmarks.mutation import checking
from benchmarks.mutation.mutants import PACKAGE, mutants_of, private_copy
from benchmarks.mutation.oracle import Oracle, cases_of

FILE = "reference/verifiers.py"
RESIDUAL = "draw(residual(p_n, q_n, out=q_n), generator)"
COIN = "u = torch.rand(x.shape, generator=generator, dtype=p.dtype, device=p.device)"


def changed(before, after):
    text = (PACKAGE / FILE).read_text()
    assert before in text
    return private_copy({FILE: text.replace(before, after, 1)})


@pytest.fixture(scope="module")
def oracle():
    with private_copy({}) as original:
        made = Oracle(cases_of("verify", None)[:2], original)
        made.prepare()
        yield made


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        (RESIDUAL, RESIDUAL, "same"),
        (COIN, COIN.replace("u = ", "u = 1 - "), "reshuffled"),
        (RESIDUAL, "draw(p_n, generator)", "wrong"),
    ],
)
def test_the_oracle_tells_a_bias_from_other_coins(oracle, monkeypatch, before, after, outcome):
    monkeypatch.setattr("benchmarks.mutation.oracle.limit_cpu", lambda _: None)  # this is no fork
    with changed(before, after) as mutant:
        assert oracle.judge(mutant)["outcome"] == outcome


def test_the_check_is_of_the_mutant_and_not_of_the_original():
    with changed(RESIDUAL, "draw(p_n, generator)") as mutant:
        found = checking.check("verify", mutant, None, ["zipf"])
    assert (found["outcome"], found["scenario"]) == ("fail", "zipf")


def test_no_site_is_in_both_samples():
    mutants = mutants_of("reference/trees.py")
    first, fresh = ({m.site for m in mutants if m.sample == name} for name in ("first", "fresh"))
    assert first and fresh and first.isdisjoint(fresh)
    assert len({each.name for each in mutants}) == len(mutants)
