"""The engines' own tests on one mutant. Each that fits its kind of subject is run."""

import random
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from scipy import stats

from benchmarks import baselines
from benchmarks.mutation.checking import function_of
from benchmarks.mutation.mutants import Copy
from benchmarks.mutation.oracle.engine import LETTERS, Engine
from benchmarks.mutation.scope import PARTS

VLLM, SGLANG, TENSORRT, TRANSFORMERS = TESTERS = ("vLLM", "SGLang", "TensorRT-LLM", "transformers")


def rivals(subject: str, copy: Copy, original: Copy, probe: Path) -> dict[str, Any]:
    """For each engine, whether any of its tests fails the mutant. A crash counts as a fail."""
    if subject == "engine":
        tests = {
            VLLM: [partial(_vllm_on_engine, copy, original, probe)],
            SGLANG: [partial(_sglang_on_engine, copy, probe)],
        }
    else:
        tests = _of_function(subject, copy)
    return {"failed_by": {name: any(map(_fails, own)) for name, own in tests.items()}}


def _fails(test: Callable[[], bool]) -> bool:
    torch.manual_seed(0)
    try:
        return bool(test())
    except Exception:
        return True


def _of_function(subject: str, copy: Copy) -> dict[str, list[Callable[[], bool]]]:
    f, tests = function_of(subject, copy), {VLLM: [], SGLANG: []}
    if "tree" in subject:  # they have no test of trees, so each gets a chain

        def verify(x: Any, p: Any, q: Any) -> Any:
            return f(x, range(-1, x.shape[1] - 1), q, p)

        del tests[SGLANG]
    else:
        verify, steps = f, copy("reference.loop").Steps
        chosen = steps(verify=f) if PARTS[subject] == "verifier" else steps()

        def decode(target: Any, draft: Any, prompts: Any, budget: int, temperature: float) -> Any:
            batch = function_of("decode_batch", copy)
            return batch(target, draft, prompts, budget, temperature=temperature, steps=chosen)

        tests[VLLM].append(partial(baselines.vllm_end_to_end, decode))
        tests[SGLANG].append(partial(baselines.sglang_logprob_gap, decode))
    if PARTS[subject] == "verifier":
        tests[VLLM].append(partial(baselines.vllm_convergence, verify))
        tests[VLLM].append(partial(baselines.vllm_positions, verify))
        tests[TENSORRT] = [partial(baselines.tensorrt_joint, verify)]
        tests[TRANSFORMERS] = [partial(baselines.transformers_order, verify)]
    return tests


def _vllm_on_engine(copy: Copy, original: Copy, probe: Path) -> bool:
    """As `baselines.vllm_end_to_end`, with the unmutated engine as the side without drafts."""
    rng = random.Random(0)
    engines = Engine(copy, probe), Engine(original, probe, drafts=False)
    body = {"temperature": 0, "max_tokens": 10}
    bodies = [body | {"prompt": rng.choices(LETTERS, k=4)} for _ in range(100)]
    pairs = zip(*(engine.answer(bodies) for engine in engines), strict=True)
    if sum(first["text"] == second["text"] for first, second in pairs) <= 80:
        return True
    body = {"prompt": LETTERS[:2], "temperature": 0.8, "max_tokens": 2, "n": 4000}
    first, second = (
        Counter(each["text"] for each in engine.answer([body | {"seed": seed}]))
        for seed, engine in enumerate(engines)
    )
    cells = [[first[text], second[text]] for text in first | second]
    return stats.chi2_contingency(cells).pvalue < baselines.ALPHA


def _sglang_on_engine(copy: Copy, probe: Path) -> bool:
    """As `baselines.sglang_logprob_gap`, with the engine's own logprobs of decode and prefill."""
    engine, rng = Engine(copy, probe), random.Random(0)
    for length in (3, 5, 8, 13):
        body = {"prompt": rng.choices(LETTERS, k=length), "temperature": 0}
        (decoded,) = engine.answer([body | {"max_tokens": 48, "logprobs": 0}])
        whole = body["prompt"] + decoded["tokens"]
        (read,) = engine.answer([{"prompt": whole, "max_tokens": 1, "prompt_logprobs": 0}])
        rows = zip(decoded["tokens"], decoded["logprobs"], read["prompt"][length:], strict=True)
        if not all(abs(own - listed[str(t)]["logprob"]) < 0.5 for t, own, listed in rows):
            return True
    return False
