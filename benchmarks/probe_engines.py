"""The probes on real servers: how close their logprobs are, and how often drafts are accepted."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import httpx
import numpy as np
import torch

from benchmarks.common import table, write_report
from benchmarks.probe_sensitivity import FAMILIES, letters, logprobs
from engines.serving import llamacpp_command, serving, vllm_command
from engines.serving import vllm_speculation as speculation
from losscheck import write_probe
from losscheck.probes import Probe
from losscheck.probes.tokens import LETTER_IDS

CONTEXTS, OUTPUT, PROMPTS, DRAFTS = (8, 4000), 100, 16, 3


def llama_server(model: Path, *flags: str | Path) -> AbstractContextManager[str]:
    return serving(llamacpp_command("-td", "1", "-np", "1", "-c", "8192", *flags, model=model))


def complete(url: str, prompt: list[int], **fields: object) -> dict:
    plain = {"max_tokens": OUTPUT, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    body = {"prompt": prompt, **plain, **fields}
    reply = httpx.post(f"{url}/v1/completions", json=body, timeout=300, trust_env=False)
    return reply.raise_for_status().json()


def errors(url: str, probe: Probe) -> Iterator[str]:
    generator, exact = np.random.default_rng(0), probe.copies().precise
    for context in CONTEXTS:
        prompt = letters(generator, context)
        choice = complete(url, prompt, logprobs=1, seed=0)["choices"][0]
        tokens, listed = list(choice["text"].encode()), choice["logprobs"]
        theirs = listed.get("token_logprobs") or [entry["logprob"] for entry in listed["content"]]
        ours = logprobs(exact, prompt, tokens)[range(OUTPUT), np.subtract(tokens, LETTER_IDS[0])]
        yield f"{(ours - torch.tensor(theirs)).abs().max():.1g}"


def replies(url: str, temperature: float) -> list[dict]:
    generator = np.random.default_rng(1)
    return [complete(url, letters(generator, 32), temperature=temperature) for _ in range(PROMPTS)]


def vllm_counts(url: str) -> np.ndarray:
    """Steps, and how many of them accepted each draft."""
    metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    pattern = r"^vllm:spec_decode_num_(?:drafts|accepted_tokens_per_pos)_total\S* (\S+)"
    return np.array(re.findall(pattern, metrics, re.MULTILINE), dtype=float)


def vllm_acceptance(url: str) -> Iterator[str]:
    for temperature in (0, 1):
        before = vllm_counts(url)
        replies(url, temperature)
        steps, *accepted = vllm_counts(url) - before
        yield f"{sum(accepted) / steps / DRAFTS:.0%} ({accepted[-1] / steps:.0%})"


def llama_acceptance(url: str) -> Iterator[str]:
    for temperature in (0, 1):
        timings = [reply["timings"] for reply in replies(url, temperature)]
        accepted, drafted = (
            sum(t[key] for t in timings) for key in ("draft_n_accepted", "draft_n")
        )
        yield f"{accepted / drafted:.0%}"


def measure(probes: dict[str, Probe]) -> tuple[list[list[str]], list[list[str]]]:
    agreement, acceptance = [], []
    for family in FAMILIES:
        with llama_server(probes[family].paths["target_gguf"]) as url:
            agreement.append(["llama.cpp", family, "float16 cache", *errors(url, probes[family])])
    pair, limits = probes["attention"].paths, ["--spec-draft-p-min", "0", "--spec-draft-n-max"]
    for name, flags in {
        "draft": [
            pair["target_gguf"],
            "-md",
            pair["draft_gguf"],
            "--spec-type",
            "draft-simple",
        ],
        "MTP": [probes["hybrid"].paths["mtp_gguf"], "--spec-type", "draft-mtp"],
    }.items():
        with llama_server(*flags, *limits, str(DRAFTS)) as url:
            acceptance.append(["llama.cpp", name, *llama_acceptance(url)])
    eagle3 = speculation("eagle3", model=probes["eagle3"].paths["eagle3"])
    for family, dtype, name, flags in (
        ("attention", "float32", "draft", speculation("draft_model", model=pair["draft"])),
        ("eagle3", "float32", "EAGLE-3", eagle3),
        ("hybrid", "bfloat16", "MTP", [*speculation("mtp"), "--no-enable-prefix-caching"]),
        ("window", "float32", None, []),
        ("moe", "bfloat16", None, []),
    ):
        with serving(vllm_command(*flags, dtype=dtype), **probes[family].paths) as url:
            agreement.append(["vLLM", family, dtype, *errors(url, probes[family])])
            if name:
                acceptance.append(["vLLM", name, *vllm_acceptance(url)])
    return agreement, acceptance


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        families = (*FAMILIES, "eagle3")
        agreement, acceptance = measure({f: write_probe(f"{folder}/{f}", f) for f in families})
    write_report(
        "probe-engines",
        "The probes on real servers",
        "llama.cpp build 9222, and vLLM 0.32.0 with its CPU back end repaired.",
        "## Logprobs",
        f"The largest error, in nats, in the logprobs of {OUTPUT} sampled tokens.",
        table(["Engine", "Family", "Precision", *(f"After {n:,}" for n in CONTEXTS)], agreement),
        "## Drafts",
        f"The share of drafts accepted, at {DRAFTS} a step, in {PROMPTS} outputs of {OUTPUT} "
        "tokens. In brackets is the share of steps that accept all, and so reach the bonus token. "
        "Both engines draft greedily, which is why sampling accepts fewer.",
        table(["Engine", "Drafter", "Greedy", "Temperature 1"], acceptance),
    )


if __name__ == "__main__":
    main()
