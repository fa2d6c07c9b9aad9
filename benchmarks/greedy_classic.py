"""The classic case: a token flips between decode and prefill in bfloat16, and not in float32."""

from collections.abc import Iterator

import torch

from benchmarks.common import table, write_report
from benchmarks.greedy_runs import PROMPTS, SMALL, greedy_run
from losscheck.diagnosis.shapes import logits_by_shape, parting_layers
from losscheck.judges.greedy.findings import quote
from losscheck.judges.greedy.outputs import spell
from losscheck.models.loading import ModelCopies
from losscheck.models.scoring import score

BUDGET = 48


def flips(model: ModelCopies) -> Iterator[tuple[int, list[int], list[int], list[int]]]:
    """Each prompt, its ids, an output so far, and the tokens that decode and prefill then take."""
    for number in range(len(PROMPTS)):
        (decoded,) = greedy_run("plain", model, "bfloat16", range(number, number + 1), BUDGET)
        prompt, tokens, low_precision = (
            decoded.prompt_token_ids,
            decoded.token_ids,
            model.at("bfloat16"),
        )
        prefilled = torch.cat([chunk.logits for chunk in score(low_precision, [(prompt, tokens)])])
        for index, best in enumerate(prefilled.argmax(1).tolist()):
            if best != tokens[index]:
                shapes = dict(logits_by_shape(low_precision, prompt + tokens[:index], index))
                chosen = [int(shapes[shape].argmax()) for shape in ("decode", "prefill")]
                if chosen[0] != chosen[1]:
                    yield number, prompt, tokens[:index], chosen


def main() -> None:
    model = ModelCopies(SMALL)
    number, prompt, prefix, tokens = next(flips(model))
    context, rows = prompt + prefix, []
    layers = parting_layers(model.at("bfloat16"), context, len(prefix))
    for dtype in ("bfloat16", "float16", "float32"):
        for shape, logits in logits_by_shape(model.at(dtype), context, len(prefix), (2, 8)):
            choice = quote(model, int(logits.argmax()), context)
            rows.append([dtype, shape, *(f"{logits[token]:.4f}" for token in tokens), choice])
    write_report(
        "greedy-classic",
        "One token flips between decode and prefill",
        f"SmolLM2-135M-Instruct, with no speculation. This is the first flip in "
        f"fixtures/prompts.txt: new token {len(prefix)} of prompt {number}, after\n\n"
        f"    {spell(model.tokenizer, context)!r}",
        table(["dtype", "Shape", *(quote(model, t, context) for t in tokens), "argmax"], rows),
        "Of two equal logits, argmax takes the lower id.",
        f"{layers.title}, in bfloat16:",
        table(layers.columns, layers.rows),
    )


if __name__ == "__main__":
    main()
