"""The speed of the references, beside plain torch and transformers."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.common import table, write_report
from losscheck import reference
from losscheck.models.loading import load_model, load_tokenizer, quiet_transformers
from losscheck.subjects import transformers_generate

ROWS, DRAFTS, VOCABULARY = 64, 4, 50_257
NEW_TOKENS = 32
PROMPT = "The river rose all night, and by morning the river had covered the"


def now(device: torch.device) -> float:
    """CPU time on a CPU. On a GPU, the clock's time once all that is queued has run."""
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(calls: Sequence[Callable[[], Any]], device: torch.device, repeats: int) -> list[float]:
    """The median time of each call. They take turns, after a warm-up, so that drift hits all."""

    def once(call: Callable[[], Any]) -> float:
        start = now(device)
        call()
        return now(device) - start

    rounds = [[once(call) for call in calls] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def plain_verify(x: Tensor, p: Tensor, q: Tensor, *, every_position: bool) -> Tensor:
    """Speculative sampling as it is usually batched, drawing with `multinomial`."""
    p_x, q_x = (rows.gather(2, x[..., None])[..., 0] for rows in (p, q))
    n = (torch.rand_like(p_x) * q_x < p_x).cumprod(1).sum(1)
    rows = torch.arange(len(x), device=x.device)
    if every_position:
        recovered = torch.multinomial((p[:, :-1] - q).clamp(min=1e-30).flatten(0, 1), 1)
        last = torch.cat([recovered.view(x.shape), torch.multinomial(p[:, -1], 1)], 1)[rows, n]
    else:
        q_n = q[rows, n.clamp(max=DRAFTS - 1)] * (n < DRAFTS)[:, None]
        last = torch.multinomial((p[rows, n] - q_n).clamp(min=0), 1)[:, 0]
    return reference.verifiers.assemble(x, n, last)


def verifier_table(device: torch.device) -> str:
    target = 3 * torch.randn(ROWS, DRAFTS + 1, VOCABULARY, device=device)
    draft = target[:, :-1] + 0.7 * torch.randn(ROWS, DRAFTS, VOCABULARY, device=device)
    p, q = target.softmax(-1), draft.softmax(-1)
    x = reference.draw(q)
    ours = partial(reference.verify, x, p, q)
    theirs = partial(transformers_generate.verify, x, draft, target)
    plain = partial(plain_verify, x, p, q)
    contests = [
        ("transformers, in a loop", theirs, ours, "10"),
        ("plain torch, a draw at every position", partial(plain, every_position=True), ours, "10"),
        ("plain torch, one draw for each row", partial(plain, every_position=False), ours, "none"),
        (
            "transformers, with the reference paying for softmax too",
            theirs,
            lambda: reference.verify(x, target.softmax(-1), draft.softmax(-1)),
            "none",
        ),
    ]
    rows = [
        [name, *_comparison(*seconds([other, own], device, 9), 1e3), goal]
        for name, other, own, goal in contests
    ]
    return table(["Baseline", "Its ms", "Reference ms", "Times faster", "Target"], rows)


def draws_table(device: torch.device) -> str:
    probs = (3 * torch.randn(DRAFTS, VOCABULARY, device=device)).softmax(-1)
    few, many = 32, 250_000
    ours = partial(reference.draw_many, probs, many)
    contests = [
        (
            "`multinomial` on one copy of the row for each draw",
            lambda: torch.multinomial(probs.repeat(few, 1), 1),
            few,
            "1,000",
        ),
        ("`multinomial(replacement=True)`", lambda: probs.multinomial(many, True), many, "none"),
    ]
    rows = []
    for name, other, draws, goal in contests:
        theirs, own = seconds([other, ours], device, 5)
        rows.append([name, *_comparison(theirs / draws, own / many, 1e9 / len(probs)), goal])
    sizes = [
        [
            f"{draws:,}",
            f"{_largest_tensor(partial(reference.draw_many, probs, draws)) / 1e6:.1f}",
            f"{draws * probs.nbytes / 1e6:,.0f}",
        ]
        for draws in (1_000, 100_000, 1_000_000)
    ]
    return "\n\n".join(
        [
            table(["Baseline", "Its ns a draw", "Reference ns", "Times faster", "Target"], rows),
            table(["Draws from each row", "Largest tensor, MB", "Draws x V would be, MB"], sizes),
        ]
    )


def decoding_rows(name: str, target: Any, draft: Any, prompt: list[int], repeats: int) -> list[Any]:
    """Sampled speculation is left out: its work depends on the luck of each side's coins."""
    ids = torch.tensor([prompt], device=target.device)
    budget = {"max_new_tokens": NEW_TOKENS}
    common = budget | {"attention_mask": torch.ones_like(ids), "eos_token_id": None}

    def generate(**options: Any) -> list[int]:
        return target.generate(ids, **common, **options)[0, len(prompt) :].tolist()

    plain = partial(reference.decode_plain, target, prompt, **budget)
    pair = {"target": target, "draft": draft, "prompt": prompt, "temperature": 0, **budget}
    contests = {
        "plain, greedy": (partial(generate, do_sample=False), partial(plain, temperature=0)),
        "plain, sampled": (partial(generate, do_sample=True, top_k=0), plain),
        "speculative, greedy": (
            partial(transformers_generate.assisted, num_draft_tokens=DRAFTS, **pair),
            partial(reference.decode, num_draft_tokens=DRAFTS, **pair),
        ),
    }
    rows = []
    for mode, (theirs, ours) in contests.items():
        first, second = theirs(), ours()
        if len(first) != len(second) or ("greedy" in mode and first != second):
            raise RuntimeError(f"{name}, {mode}: the two sides did different work")
        times = seconds([theirs, ours], target.device, repeats)
        rows.append([name, mode, *_comparison(*times, 1e3 / NEW_TOKENS)])
    return rows


def decoding_table(rows: list[Any]) -> str:
    return table(["Models", "Mode", "`generate`, ms a token", "Reference", "Times faster"], rows)


def small_llama_rows(device: torch.device) -> list[Any]:
    """A random Llama, with its own first layer as the draft."""
    target, draft = (
        transformers.LlamaForCausalLM(
            transformers.LlamaConfig(
                vocab_size=1_000,
                hidden_size=64,
                intermediate_size=128,
                num_hidden_layers=layers,
                num_attention_heads=4,
                eos_token_id=None,
            )
        )
        .eval()
        .to(device)
        for layers in (4, 1)
    )
    draft.load_state_dict(target.state_dict(), strict=False)
    return decoding_rows("random Llama, 4 layers and 1", target, draft, [5, 6, 7, 8], 7)


def one_verification(device: torch.device) -> list[str]:
    return [
        "## One verification",
        f"`reference.verify` on {ROWS} distinct rows, with K = {DRAFTS} and V = {VOCABULARY:,}. "
        "transformers' verifier takes logits and the others take probabilities, so the last row "
        "starts both sides from logits.",
        verifier_table(device),
    ]


def sections(device: torch.device) -> list[str]:
    """The measurements that need no download."""
    return [
        *one_verification(device),
        "## Many draws from shared rows",
        f"`reference.draw_many` on {DRAFTS} rows, with V = {VOCABULARY:,}. With replacement, torch "
        "uses an inverse CDF too.",
        draws_table(device),
        "## Decoding",
        f"{NEW_TOKENS} new tokens in float32, with {DRAFTS} drafts a round. Greedy outputs are "
        "checked to be equal. The target is 1 or more.",
    ]


def _comparison(theirs: float, ours: float, unit: float) -> list[str]:
    def figure(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    return [figure(theirs * unit), figure(ours * unit), figure(theirs / ours)]


def _largest_tensor(call: Callable[[], Any]) -> int:
    sizes = []

    class Watch(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **kwargs or {})
            sizes.append(result.nbytes if isinstance(result, Tensor) else 0)
            return result

    with Watch():
        call()
    return max(sizes)


@quiet_transformers()
def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cpu = torch.device("cpu")
    measured = sections(cpu)
    rows = small_llama_rows(cpu)
    target, draft = map(load_model, ("openai-community/gpt2", "distilbert/distilgpt2"))
    prompt = load_tokenizer("openai-community/gpt2").encode(PROMPT)
    rows += decoding_rows("GPT-2 and DistilGPT-2", target, draft, prompt, 5)
    write_report(
        "reference-speed",
        "The speed of the references",
        "CPU time on one thread. Each figure is the median of 5 to 9 runs, in which the two sides "
        "take turns.",
        *measured,
        decoding_table(rows),
    )


if __name__ == "__main__":
    main()
