"""What losscheck finds, beside the tests that engines publish: planted faults, and small biases."""

import argparse
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from benchmarks import baselines
from benchmarks.adapters import as_decoder, as_verifier
from benchmarks.common import ROOT, table, write_report
from benchmarks.smallest_bias import Remember, Subject, bias_sections
from losscheck import reference
from losscheck.checks.kinds import check, kind_of
from losscheck.faults import CATALOGUE
from losscheck.files import write_atomically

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
