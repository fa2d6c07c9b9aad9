"""In float32 the reference's speculative decoding equals `generate(do_sample=False)`."""

import torch

from benchmarks.common import table, write_report
from benchmarks.greedy_runs import LARGE, SMALL, encoded, greedy_run, short
from losscheck.models.loading import ModelCopies, quiet_transformers

PROMPTS, BUDGET = range(50), 32


def generated(model: ModelCopies) -> list[list[int]]:
    """transformers' own greedy decoding. Prompts of one length share a batch, with no padding."""
    prompts, outputs = encoded(model, PROMPTS), {}
    model.precise.generation_config.eos_token_id = None
    for length in {len(prompt) for prompt in prompts}:
        rows = [index for index, prompt in enumerate(prompts) if len(prompt) == length]
        ids = torch.tensor([prompts[index] for index in rows], device=model.device)
        with quiet_transformers():
            whole = model.precise.generate(
                ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=BUDGET
            )
        outputs.update(zip(rows, whole[:, length:].tolist(), strict=True))
    return [outputs[index] for index in PROMPTS]


def measure(name: str, draft_name: str) -> list[object]:
    model, draft = ModelCopies(name), ModelCopies(draft_name)
    ours = greedy_run("reference", model, "float32", PROMPTS, BUDGET, draft)
    equal = sum(one.token_ids == other for one, other in zip(ours, generated(model), strict=True))
    drafted = sum(one.drafted or 0 for one in ours)
    return [short(model), short(draft), f"{drafted:,}", f"{equal} of {len(PROMPTS)}"]


def main() -> None:
    rows = [measure("gpt2", "distilgpt2"), measure(LARGE, SMALL)]
    write_report(
        "greedy-float32",
        "In float32 the reference equals generate",
        table(["Target", "Draft", "Tokens drafted", "Outputs equal"], rows),
        f"The first {len(PROMPTS)} prompts of fixtures/prompts.txt, {BUDGET} new tokens each. The "
        "reference decodes them speculatively in one padded batch, and "
        "`generate(do_sample=False)` plainly and without padding.",
    )


if __name__ == "__main__":
    main()
