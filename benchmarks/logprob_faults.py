"""Every planted fault in logprobs and ranks, beside the correct subjects that must pass."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from benchmarks.common import table, write_report
from losscheck import Finding, check_loglikelihood, check_ranks
from losscheck.faults import likelihood
from losscheck.faults import logprobs as faults
from losscheck.models.toy import toy_model
from losscheck.report import worst
from suites.test_logprobs import VOCABULARY, judged


def outcome(findings: Iterable[Finding]) -> str:
    findings = list(findings)
    failed = [finding.label for finding in findings if finding.verdict == "fail"]
    return worst(f.verdict for f in findings) + (f": `{failed[0]}`" if failed else "")


def transcript_rows() -> Iterator[list[str]]:
    target = toy_model(VOCABULARY, tied=True)
    engines = [target, toy_model(VOCABULARY, tied=True, dtype=torch.bfloat16)]
    for name, fault in ({"none: the control": faults.correct} | faults.LOGPROB_FAULTS).items():
        claim = "raw" if fault is faults.tempered_on_all_rows else "auto"
        runs = ((each, fault(faults.Reporter(each), faults.mixed_batch(each))) for each in engines)
        yield [name, *(outcome(judged(target, *run, claim).values()) for run in runs)]


def function_rows() -> Iterator[list[str]]:
    controls = {f"none: {convention}": f for convention, f in faults.CORRECT_RANKS.items()}
    for name, f in (controls | faults.RANK_FAULTS).items():
        yield ["`check_ranks`", name, outcome(check_ranks(f).findings)]
    both = check_ranks(faults.rank_greater, faults.rank_at_least)
    yield ["`check_ranks`", "> in one function and >= in the other", outcome(both.findings)]
    model, tokenizer = toy_model(97), likelihood.WordTokenizer(97)
    for name, f in (
        ("none", likelihood.loglikelihood),
        ("the wrong tokens are summed at the boundary", likelihood.loglikelihood_miscounted),
    ):
        report = check_loglikelihood(partial(f, model, tokenizer), model=model, tokenizer=tokenizer)
        yield ["`check_loglikelihood`", name, outcome(report.findings)]


def main() -> None:
    write_report(
        "logprob-faults",
        "Planted faults in logprobs and ranks",
        "## In transcripts",
        "Eight lines of 20 tokens from a toy model with exact ties, half sampled and half greedy. "
        "Logprobs that are all taken after the temperature follow a valid convention, so that row "
        "is judged under the claim that they are raw.",
        table(["Fault", "float32 engine", "bfloat16 engine"], transcript_rows()),
        "## In functions",
        table(["Check", "Fault", "Verdict"], function_rows()),
    )


if __name__ == "__main__":
    main()
