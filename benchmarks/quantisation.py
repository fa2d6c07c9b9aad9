"""The tokens needed to see a quantised engine that claims to be bfloat16."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from scipy import stats
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.auditing import audit_lines, generated
from benchmarks.common import ROOT, table, write_report
from losscheck import Generation, Report
from losscheck.models.compat import cache_keyword
from losscheck.models.loading import ModelCopies
from losscheck.models.precision import speed_up_half_precision

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALPHA, PROMPT, LENGTH = 1e-6, 8, 64
LINES = (1, 2, 4, 8, 16, 32)

Rounding = Callable[[Tensor], Tensor]


def in_blocks(kind: gguf.GGMLQuantizationType, values: Tensor) -> Tensor:
    stored = gguf.quantize(values.float().numpy(), kind)
    return torch.from_numpy(gguf.dequantize(stored, kind)).to(values.dtype)


def in_fp8(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn).to(values.dtype)


@dataclass(frozen=True)
class Engine:
    weights: Rounding = torch.clone
    cache: Rounding = torch.clone


_Q8, _Q4 = (functools.partial(in_blocks, gguf.GGMLQuantizationType[n]) for n in ("Q8_0", "Q4_0"))
ENGINES = {
    "honest": Engine(),
    "8-bit weights": Engine(weights=_Q8),
    "4-bit weights": Engine(weights=_Q4),
    "FP8 cache": Engine(cache=in_fp8),
    "4-bit cache": Engine(cache=_Q4),
}

METHOD = f"""\
The engine is transformers in bfloat16, on SmolLM2-135M-Instruct. The weights of its layers, or the
entries of its cache, are rounded to llama.cpp's Q8_0 or Q4_0, or to FP8 (E4M3). It continues
{LINES[-1]} prompts of {PROMPT} tokens for {LENGTH} tokens, once greedy and once at temperature 1.
Each figure is the fewest tokens, in steps of a factor of 2, on which a test fails at alpha
{ALPHA:g}. It comes from one run. losscheck is told `--dtype bfloat16`, gets only the sampled
token's logprob, and shares no seed with the engine. With shared seeds, DiFR (arXiv 2511.20621)
reports 300 to 1,000 tokens for 4-bit weights and 10,000 for an FP8 cache, on larger models.

The match rate is the share of greedy tokens that are the float32 model's best. Its test is
binomial, against the honest engine's rate. That favours it: it allows nothing for another honest
engine that rounds more. losscheck makes the same test against its own low-precision copy, and for
that reason gives only [a note](../docs/rounding.md#match-rate)."""

COLUMNS = [
    "Engine",
    "Sampled, with logprobs",
    "Sampled, without",
    "Greedy, without",
    "Greedy, failed or noted",
    "The match rate's test",
    "Match rate",
]


@functools.cache
def reference() -> ModelCopies:
    return ModelCopies(MODEL, "cpu")


@functools.cache
@torch.inference_mode()
def lines_of(name: str) -> list[list[Generation]]:
    """The sampled lines, and the greedy ones."""
    engine, model = ENGINES[name], AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            weight.copy_(engine.weights(weight))

    class Rounded(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, *rest: Any, **more: Any) -> Any:  # type: ignore[override]
            return super().update(engine.cache(keys), engine.cache(values), *rest, **more)

    speed_up_half_precision(model)
    texts = (ROOT / "fixtures/prompts.txt").read_text().splitlines()
    encoded = AutoTokenizer.from_pretrained(MODEL)(texts).input_ids
    prompts = torch.tensor([ids[:PROMPT] for ids in encoded if len(ids) >= PROMPT][: LINES[-1]])
    torch.manual_seed(0)
    return [
        generated(model, prompts, {"temperature": heat}, LENGTH, **{cache_keyword(): Rounded()})
        for heat in (1.0, 0.0)
    ]


def tokens_to_fail(fails: Callable[[int], bool]) -> str:
    """`fails` judges so many of the first lines."""
    fails = functools.cache(fails)
    if not (fails(LINES[0]) or fails(LINES[-1])):
        return f"not in {LINES[-1] * LENGTH:,}"
    return f"{next(filter(fails, LINES)) * LENGTH:,}"


def audits_of(lines: Sequence[Generation]) -> Callable[[int], Report]:
    @functools.cache
    def audit(count: int) -> Report:
        report = audit_lines(lines[:count], model=reference(), dtype="bfloat16", alpha=ALPHA)
        print(count, report, file=sys.stderr, flush=True)
        return report

    return audit


def by_audit(audit: Callable[[int], Report], or_notes: bool = False) -> str:
    def sees(count: int) -> bool:
        noted = any(note.startswith("Match rate") for note in audit(count).notes)
        return audit(count).verdict == "fail" or (or_notes and noted)

    return tokens_to_fail(sees)


def without_logprobs(lines: Sequence[Generation]) -> list[Generation]:
    return [line.model_copy(update={"logprobs": None}) for line in lines]


@functools.cache
@torch.inference_mode()
def mismatches(name: str) -> np.ndarray:
    """For each greedy line, which of its tokens are not the float32 model's best."""
    ids = torch.tensor([line.prompt_token_ids + line.token_ids for line in lines_of(name)[1]])
    best = reference().precise(ids[:, :-1], logits_to_keep=LENGTH).logits.argmax(-1)
    return (best != ids[:, PROMPT:]).numpy()


def by_match_rate(name: str) -> list[str]:
    wrong, honest = mismatches(name), mismatches("honest").mean()
    tokens = tokens_to_fail(
        lambda count: stats.binom.sf(wrong[:count].sum() - 1, count * LENGTH, honest) <= ALPHA
    )
    return ["the baseline" if name == "honest" else tokens, f"{1 - wrong.mean():.1%}"]


def measure(name: str) -> list[str]:
    sampled, greedy = lines_of(name)
    audits = [audits_of(each) for each in (sampled, *map(without_logprobs, (sampled, greedy)))]
    row = [name, *map(by_audit, audits), by_audit(audits[-1], or_notes=True), *by_match_rate(name)]
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> None:
    rows = [measure(name) for name in ENGINES]
    write_report("quantisation", "Tokens to see a quantised engine", METHOD, table(COLUMNS, rows))


if __name__ == "__main__":
    main()
