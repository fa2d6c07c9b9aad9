"""What losscheck finds, beside the tests that engines publish: planted faults, and small biases."""

import argparse
import json
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import losscheck
from benchmarks import baselines
from benchmarks.adapters import as_decoder, as_verifier
from benchmarks.common import ROOT, table, write_report
from losscheck import reference
from losscheck.checks.kinds import check, kind_of
from losscheck.faults import CATALOGUE
from losscheck.faults.verifiers import leaking
from losscheck.files import write_atomically

Subject = Callable[..., Any]
Remember = Callable[[str, Callable[[], Any]], Any]

SECONDS = 10
LADDER = [10 ** (-step / 4) for step in range(1, 32)]
PROGRESS = ROOT / "build" / "power.json"

BASELINES: Mapping[str, tuple[Callable[..., bool], Callable[[Subject], Any]]] = {
    "vLLM 0.35 verifier": (baselines.vllm_positions, as_verifier),
    "vLLM 0.35 end to end": (baselines.vllm_end_to_end, as_decoder),
    "vLLM 2024": (baselines.vllm_convergence, as_verifier),
    "TensorRT-LLM": (baselines.tensorrt_joint, as_verifier),
    "SGLang": (baselines.sglang_logprob_gap, as_decoder),
    "transformers": (baselines.transformers_order, as_verifier),
}
CORRECT: Mapping[str, Subject] = {
    "verify": reference.verify,
    "verify_block": reference.verify_block,
    "verify_sample_and_match": reference.verify_sample_and_match,
    "verify_tree_with_replacement": reference.verify_tree_with_replacement,
    "verify_tree_deterministic": reference.verify_tree_deterministic,
    "sample": reference.sample,
    "decode": reference.decode,
}


def baseline_fails(name: str, subject: Subject) -> bool | None:
    """None if the test has no way to call this kind of subject."""
    test, adapt = BASELINES[name]
    torch.manual_seed(0)
    return None if (adapted := adapt(subject)) is None else test(adapted)


def losscheck_catches(name: str) -> bool:
    fault = CATALOGUE[name]
    report = check(fault.subject, only=[fault.caught_by], **fault.options)
    return any(finding.verdict in ("fail", fault.verdict) for finding in report.findings)


def fault_sections(remember: Remember) -> list[str]:
    subjects = {name: fault.subject for name, fault in CATALOGUE.items()} | dict(CORRECT)
    fails = {
        test: {
            name: remember(f"{test}: {name}", partial(baseline_fails, test, subject))
            for name, subject in subjects.items()
        }
        for test in BASELINES
    }
    together = {name: _any([one[name] for one in fails.values()]) for name in subjects}
    verdicts = {
        name: remember(f"losscheck: {name}", lambda f=f: check(f).verdict)
        for name, f in CORRECT.items()
    }
    ours = {name: verdict == "fail" for name, verdict in verdicts.items()} | {
        name: remember(f"losscheck: {name}", partial(losscheck_catches, name)) for name in CATALOGUE
    }
    kinds = {kind_of(subjects[name]): None for name in CATALOGUE}
    groups = [[name for name in CATALOGUE if kind_of(subjects[name]) == kind] for kind in kinds]
    everyone = {"losscheck": ours, **fails}
    summary = [
        [
            test,
            *(_count(result, names) for names in (*groups, list(CATALOGUE))),
            _count(result, [name for name in CORRECT if result[name] is not None]),
        ]
        for test, result in (everyone | {"The six together": together}).items()
    ]
    marks = {True: "caught", False: "missed", None: "-"}
    return [
        "## Planted faults",
        table(["Test", *(f"{kind.title()}s" for kind in kinds), "All", "False fails"], summary),
        "A dash marks a kind of subject that the test cannot call. To give the baselines every "
        "chance, verifiers are also put inside the reference loop for the end-to-end tests, and "
        "samplers inside a sample-and-match verifier. Each test ran once, with seed 0. The faults "
        "are losscheck's own catalogue, and losscheck was built to catch them, which the baselines "
        "were not.",
        "For each fault, losscheck runs only the scenario that the catalogue names, with the seed "
        "and the share of alpha that it has in a default run. "
        f"{sum(fault.verdict == 'warning' for fault in CATALOGUE.values())} faults are meant to "
        "give a warning, which counts as caught. The correct subjects get the whole default check: "
        + ", ".join(f"`{name}` {verdict}" for name, verdict in verdicts.items())
        + ".",
        table(
            ["Fault", *everyone],
            [[f"`{name}`", *(marks[one[name]] for one in everyone.values())] for name in CATALOGUE],
        ),
    ]


def understating(bias: float) -> Subject:
    """Verifies against q / (1 + bias), and so accepts a little too often."""

    def verify(draft_tokens: Tensor, target_probs: Tensor, draft_probs: Tensor) -> Tensor:
        return reference.verify(draft_tokens, target_probs, draft_probs / (1 + bias))

    return verify


def _sampled(subject: Subject, scale: float) -> bool:
    options = {"method": "sample", "only": "distribution[plain]", "resolution": 1e-4}
    report = losscheck.check_verifier(subject, max_samples=round(200_000 * scale), **options)
    return report.verdict == "fail"


def _scaled(test: Callable[..., bool]) -> Callable[[Subject, float], bool]:
    return lambda subject, scale: test(as_verifier(subject), scale)


SCALED: Mapping[str, Callable[[Subject, float], bool]] = {
    "losscheck, sampling only": _sampled,
    "vLLM 0.35 verifier": _scaled(partial(baselines.vllm_positions, wide=False)),
    "TensorRT-LLM": _scaled(baselines.tensorrt_joint),
    "transformers": _scaled(baselines.transformers_order),
}
UNSCALED: Mapping[str, Callable[[Subject], bool]] = {
    "losscheck": lambda subject: losscheck.check_verifier(subject).verdict == "fail",
    "vLLM 2024": lambda subject: baselines.vllm_convergence(as_verifier(subject)),
}


def smallest_bias(test: str, family: Callable[[float], Subject]) -> tuple[float | None, float]:
    """The lowest rung of LADDER on which `test` fails, by bisection, and its longest run."""
    if test in SCALED:
        scale = 1.0
        while (spent := _timed(partial(SCALED[test], family(0), scale))[1]) < SECONDS / 20:
            scale *= 4
        fails = partial(SCALED[test], scale=scale * SECONDS / spent)
    else:
        fails = UNSCALED[test]
    found, missed, longest = -1, len(LADDER), 0.0
    while missed - found > 1:
        rung = (found + missed) // 2
        failed, spent = _timed(partial(fails, family(LADDER[rung])))
        found, missed = (rung, missed) if failed else (found, rung)
        longest = max(longest, spent)
    return LADDER[found] if found >= 0 else None, longest


def bias_table(family: Callable[[float], Subject], remember: Remember) -> str:
    found = {
        test: remember(f"{test}: {family.__name__}", partial(smallest_bias, test, family))
        for test in (*SCALED, *UNSCALED)
    }
    ours = found["losscheck"][0]
    rows = [
        [
            test,
            f"{bias:.1e}" if bias else "none",
            f"{bias / ours:.3g}" if bias and ours else "-",
            f"{spent:.1f}",
        ]
        for test, (bias, spent) in sorted(found.items(), key=lambda item: item[1][0] or 1)
    ]
    return table(["Test", "Smallest b found", "Times losscheck's", "Longest run, CPU s"], rows)


def bias_sections(remember: Remember) -> list[str]:
    return [
        f"## The smallest bias found in {SECONDS} s",
        "`losscheck` is the default `check_verifier`, which enumerates these subjects. `sampling "
        "only` is what remains for a subject that cannot be enumerated, such as a GPU kernel. That "
        f"row and the baselines draw as many samples as fit in {SECONDS} s; vLLM's verifier test "
        "spends them all at V = 16, and its 2024 test cannot gain from more. b is bisected in "
        "steps of 1.78 with one run a step, so each figure can be off by a step. The target is "
        "that the best baseline needs 100 times losscheck's b.",
        "### Within the support",
        "The verifier divides q by 1 + b, and so accepts a little too often.",
        bias_table(understating, remember),
        "### A leak",
        "The verifier accepts a share b of the drafts that it should reject, even those of "
        "probability 0. transformers' test offers such a draft in every row, so a single leak "
        "fails it. losscheck's enumeration counts an impossible output by its mass, and by default "
        "puts a total variation below 1e-5 down to rounding.",
        bias_table(leaking, remember),
    ]


def _timed(call: Callable[[], bool]) -> tuple[bool, float]:
    torch.manual_seed(0)
    start = time.process_time()
    return call(), time.process_time() - start


def _any(results: list[bool | None]) -> bool | None:
    return None if set(results) == {None} else any(results)


def _count(result: Mapping[str, bool | None], names: list[str]) -> str:
    values = [result[name] for name in names]
    return "-" if _any(values) is None else f"{values.count(True)} of {len(values)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resume", action="store_true", help=f"keep the results in {PROGRESS}")
    saved = json.loads(PROGRESS.read_text()) if parser.parse_args().resume else {}
    PROGRESS.parent.mkdir(exist_ok=True)

    def remember(key: str, measure: Callable[[], Any]) -> Any:
        if key not in saved:
            saved[key] = measure()
            print(key, saved[key], flush=True)
            write_atomically(PROGRESS, json.dumps(saved, indent=1))
        return saved[key]

    torch.set_num_threads(1)
    write_report(
        "power",
        "Power, beside the published tests",
        "The baselines are the tests of vLLM, TensorRT-LLM, SGLang and transformers, rewritten in "
        "`benchmarks/baselines.py` from their sizes, statistics and thresholds, on toy inputs. "
        f"Every test with a significance level uses {baselines.ALPHA:g}.",
        *fault_sections(remember),
        *bias_sections(remember),
    )


if __name__ == "__main__":
    main()
