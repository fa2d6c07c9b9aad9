"""Honest engines under the server suite, over many seeds: none may be failed."""

import tempfile
from collections import Counter

import losscheck
from benchmarks.common import table, write_report
from engines.serving import serving, vllm_command
from losscheck.probes import Probe

SEEDS, TOKENS, CONTEXT = 20, 8000, 1024
DTYPES = ("float32", "bfloat16")


def measure(dtype: str, probe: Probe) -> list[str]:
    reports = []
    command = vllm_command("--max-model-len", str(CONTEXT), dtype=dtype)
    with serving(command, **probe.paths) as url:
        for seed in range(SEEDS):
            options = {"dtype": dtype, "max_tokens": TOKENS, "seed": seed}
            reports.append(losscheck.check_server(url, probe=probe.directory, **options))
            print(dtype, seed, reports[-1].verdict, flush=True)
            if reports[-1].verdict != "pass":
                print(reports[-1])
    verdicts = Counter(report.verdict for report in reports)
    tokens = sum(each.tokens for report in reports for each in report.coverage)
    counts = (verdicts[name] for name in ("pass", "inconclusive", "error", "fail"))
    return [dtype, f"{tokens:,}", *map(str, counts)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        probe = losscheck.write_probe(folder)
        rows = [measure(dtype, probe) for dtype in DTYPES]
    write_report(
        "server-honest",
        "Honest engines under the server suite",
        f"vLLM 0.32.0 on a CPU, without speculation, on the attention probe with a context of "
        f"{CONTEXT:,} tokens. Each row is {SEEDS} seeds of the whole suite at `--max-tokens "
        f"{TOKENS}`, with `--dtype` as served and the default alpha.",
        table(["Precision", "Tokens judged", "Pass", "Inconclusive", "Error", "Fail"], rows),
    )


if __name__ == "__main__":
    main()
