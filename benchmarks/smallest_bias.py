"""The smallest bias that each test finds in a verifier, given the same time."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

import losscheck
from benchmarks import baselines
from benchmarks.common import table, write_report
from losscheck.faults.verifiers import leaking, understating

Subject = Callable[..., Any]
Family = Callable[[float], Subject]
Test = Callable[[Family], Callable[[Subject], bool]]
"""Fits itself to the time allowed on a family's correct member. Then says if it fails a subject."""

SECONDS = 10
LADDER = [10 ** (-step / 4) for step in range(1, 49)]


def fails(subject: Subject, **options: Any) -> bool:
    return losscheck.check_verifier(subject, **options).verdict == "fail"


def as_verifier(subject: Subject) -> baselines.Verifier:
    return lambda x, p, q: subject(draft_tokens=x, target_probs=p, draft_probs=q)


def fixed(test: Callable[[Subject], bool]) -> Test:
    return lambda _: test


def filling_the_time(test: Callable[[Subject, float], bool]) -> Test:
    """`test` takes a factor on its number of samples."""

    def fitted(family: Family) -> Callable[[Subject], bool]:
        scale = 1.0
        while (spent := _timed(partial(test, family(0), scale))[1]) < SECONDS / 10:
            scale *= 4
        return lambda subject: test(subject, scale * SECONDS / spent)

    return fitted


def baseline(test: Callable[..., bool]) -> Test:
    return filling_the_time(lambda subject, scale: test(as_verifier(subject), scale))


def sampling(only: str) -> Test:
    options = {"method": "sample", "only": only, "resolution": 1e-4}
    return filling_the_time(
        lambda subject, scale: fails(subject, max_samples=round(200_000 * scale), **options)
    )


BASELINES: Mapping[str, Test] = {
    "vLLM 0.35 verifier": baseline(partial(baselines.vllm_positions, wide=False)),
    "vLLM 2024": fixed(lambda subject: baselines.vllm_convergence(as_verifier(subject))),
    "TensorRT-LLM": baseline(baselines.tensorrt_joint),
    "transformers": baseline(baselines.transformers_order),
}
DEFAULTS: Mapping[str, Test] = {
    "losscheck": fixed(fails),
    "losscheck, sampling": fixed(partial(fails, method="sample")),
}
_FAINT, _DISJOINT = "distribution[faint residual]", "support[disjoint supports]"
WITHIN: Mapping[str, Test] = {**DEFAULTS, f"losscheck, sampling `{_FAINT}`": sampling(_FAINT)}
LEAK: Mapping[str, Test] = {
    **DEFAULTS,
    f"losscheck, sampling `{_DISJOINT}`": sampling(_DISJOINT),
    f"losscheck, `{_DISJOINT}` with `tolerance=0`": fixed(
        partial(fails, only=_DISJOINT, tolerance=0)
    ),
}


def smallest_bias(test: Test, family: Family) -> tuple[float | None, float]:
    """The lowest rung of LADDER on which `test` fails, by bisection, and its longest run."""
    judge = test(family)
    if _timed(partial(judge, family(0)))[0]:
        raise RuntimeError(f"a test fails the correct member of {family.__name__}")
    found, missed, longest = -1, len(LADDER), 0.0
    while missed - found > 1:
        rung = (found + missed) // 2
        failed, spent = _timed(partial(judge, family(LADDER[rung])))
        found, missed = (rung, missed) if failed else (found, rung)
        longest = max(longest, spent)
    return LADDER[found] if found >= 0 else None, longest


def bias_table(family: Family, ours: Mapping[str, Test]) -> str:
    found = {name: smallest_bias(test, family) for name, test in {**ours, **BASELINES}.items()}
    best = min(found[name][0] or 1 for name in BASELINES)
    rows = [
        [
            name,
            f"{bias:.1e}{', the lowest tried' * (bias == LADDER[-1])}" if bias else "none",
            f"{float(f'{best / bias:.2g}'):,g}" if bias else "-",
            f"{spent:.1f}",
        ]
        for name, (bias, spent) in sorted(found.items(), key=lambda item: item[1][0] or 1)
    ]
    columns = ["Test", "Smallest b found", "The best baseline's over it", "Longest run, CPU s"]
    return table(columns, rows)


def _timed(call: Callable[[], bool]) -> tuple[bool, float]:
    torch.manual_seed(0)
    start = time.process_time()
    return call(), time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    write_report(
        "smallest-bias",
        f"The smallest bias found in {SECONDS} s",
        "The baselines are the tests of vLLM, TensorRT-LLM and transformers, rewritten in "
        "`benchmarks/baselines.py` from their sizes, statistics and thresholds, on toy inputs. "
        f"Every test with a significance level uses {baselines.ALPHA:g}.",
        "`losscheck` is the default `check_verifier`, which enumerates these subjects. `losscheck, "
        "sampling` is the same for a subject that cannot be enumerated, such as a GPU kernel. Each "
        "baseline spends its time on one input, so a row that names a scenario does too: on the "
        "one that suits the fault.",
        f"Those rows and the baselines draw as many samples as fit in {SECONDS} s. vLLM's verifier "
        "test spends them all at V = 16, and its 2024 test cannot gain from more. Every test must "
        "first spare b = 0. Then b is bisected in steps of 1.78 with one run a step, so each "
        "figure can be off by a step, or by several where one rare token decides. The target is "
        "that the best baseline needs 100 times losscheck's b.",
        "## Within the support",
        "The verifier divides q by 1 + b, and so accepts a little too often.",
        bias_table(understating, WITHIN),
        "## A leak",
        "The verifier accepts a share b of the drafts that it should reject, even those of "
        "probability 0. transformers' test offers such a draft in every row, so a single leak "
        "fails it, and no sampling can do better for the same number of rows. Enumeration weighs a "
        "leak of any size, but by default a probability below 1e-5 is reported and not failed. "
        "`tolerance=0` asks what transformers' test asks.",
        bias_table(leaking, LEAK),
    )


if __name__ == "__main__":
    main()
