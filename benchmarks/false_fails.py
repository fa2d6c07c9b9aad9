"""How often an honest decoder, audit or server is failed, at an alpha large enough to measure."""

import functools
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import losscheck
from benchmarks.auditing import audit_lines, generated
from benchmarks.common import ROOT, table, write_report
from engines.serving import serving, vllm_command, vllm_speculation
from losscheck import Report, reference
from losscheck.checks.kinds import check, scenario_labels
from losscheck.checks.server import run as server_run
from losscheck.checks.server.scenarios import SCENARIOS
from losscheck.models.loading import ModelCopies
from losscheck.models.precision import speed_up_half_precision

ALPHA, RUNS, DTYPES = 0.01, 100, ("float32", "bfloat16")
DECODER_SAMPLES, VERIFIER_SAMPLES = 500, 5000
MODEL, LINES, LENGTH = "distilbert/distilgpt2", 4, 40
SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 0.0},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 0.3},
)
SERVER_SCENARIOS, SERVER_TOKENS, CONTEXT = 3, 30_000, 1024

METHOD = f"""\
Every run has a seed of its own, a reduced budget and alpha = {ALPHA}. A run of a check takes a part
of its scenarios, in turn, and spends the whole of alpha on that part. A full check divides alpha
among its scenarios, so by the union bound it is held to the same rate. A reduced budget is often
too small for a pass, and then the verdict is inconclusive.

- **Decoders:** one scenario of `reference.decode`, sampled and never enumerated, with
  `max_samples={DECODER_SAMPLES}`.
- **Verifiers:** the same for `reference.verify`, with `max_samples={VERIFIER_SAMPLES}`.
- **Audits:** {LINES} outputs of {LENGTH} tokens from DistilGPT-2, by transformers' `generate` with
  eager attention. The settings take turns: greedy, two temperatures alone and two with filters.
  Every other run also has logprobs. In bfloat16 this model's logits are rounded by up to 0.25.
- **Servers:** {SERVER_SCENARIOS} scenarios at `--max-tokens {SERVER_TOKENS}`, on vLLM 0.32.0 with a
  draft model. It serves the attention probe on a CPU, with a context of {CONTEXT:,} tokens."""


def of_function(subject: Callable[..., Any], samples: int, dtype: str) -> Iterator[Report]:
    labels = scenario_labels(subject, dtype=dtype)
    sampled = [label for label in labels if label != "all[not contiguous]"]
    for seed in range(RUNS):
        yield check(
            subject,
            only=sampled[seed % len(sampled)],
            alpha=ALPHA * len(labels),
            method="sample",
            max_samples=samples,
            dtype=dtype,
            seed=seed,
        )


def of_audits(dtype: str) -> Iterator[Report]:
    engine = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="eager")
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), ModelCopies(MODEL, "cpu")
    text = tokenizer.encode(" ".join((ROOT / "fixtures/prompts.txt").read_text().splitlines()))
    speed_up_half_precision(engine)
    torch.manual_seed(0)
    share = RUNS // len(SETTINGS)
    for place, settings in enumerate(SETTINGS):
        starts = torch.randint(len(text) - 8, (share * LINES, 1))
        made = generated(engine, torch.tensor(text)[starts + torch.arange(8)], settings, LENGTH)
        for run in range(share):
            left_out = {"logprobs": None} if run % 2 else {}
            lines = [line.model_copy(update=left_out) for line in made[run::share]]
            yield audit_lines(
                lines, model=model, dtype=dtype, alpha=ALPHA, seed=place * share + run
            )


def of_servers(dtype: str) -> Iterator[Report]:
    flags = (*vllm_speculation("draft_model", model="{draft}"), "--max-model-len", str(CONTEXT))
    with tempfile.TemporaryDirectory() as folder:
        probe = losscheck.write_probe(folder)
        with serving(vllm_command(*flags, dtype=dtype), **probe.paths) as url:
            for seed in range(RUNS):
                places = range(seed * SERVER_SCENARIOS, (seed + 1) * SERVER_SCENARIOS)
                chosen = [SCENARIOS[place % len(SCENARIOS)] for place in places]
                with mock.patch.object(server_run, "SCENARIOS", chosen):  # they share all of alpha
                    yield losscheck.check_server(
                        url,
                        probe=folder,
                        only=[f"all[{scenario.name}]" for scenario in chosen],
                        max_tokens=SERVER_TOKENS,
                        dtype=dtype,
                        alpha=ALPHA,
                        seed=seed,
                    )


KINDS: dict[str, Callable[[str], Iterator[Report]]] = {
    "decoders": functools.partial(of_function, reference.decode, DECODER_SAMPLES),
    "verifiers": functools.partial(of_function, reference.verify, VERIFIER_SAMPLES),
    "audits": of_audits,
    "servers": of_servers,
}


def verdicts_of(kind: str, dtype: str) -> Counter[str]:
    verdicts = Counter[str]()
    for report in KINDS[kind](dtype):
        verdicts[report.verdict] += 1
        if report.verdict in ("fail", "error"):
            print(report, file=sys.stderr)
    print(kind, dtype, dict(verdicts), file=sys.stderr, flush=True)
    return verdicts


def main() -> None:
    found = {(kind, dtype): verdicts_of(kind, dtype) for kind in KINDS for dtype in DTYPES}
    names = ("pass", "inconclusive", "error", "fail")
    rows = [[*key, each.total(), *(each[name] for name in names)] for key, each in found.items()]
    total = sum(found.values(), Counter())
    runs, fails = total.total(), total["fail"]
    write_report(
        "false-fails",
        "False fails",
        METHOD,
        table(["Subject", "Precision", "Runs", *map(str.capitalize, names)], rows),
        f"**{fails} of {runs:,} runs failed.** The rate is below "
        f"{stats.beta.ppf(0.95, fails + 1, runs - fails):.4f} with 95% confidence.",
    )


if __name__ == "__main__":
    main()
