"""Records the rows of real models that the checks ship, so that a check downloads nothing.

Run `python -m benchmarks.real_rows` to rebuild losscheck/models/real_rows.npz.
"""

import numpy as np
import torch

from losscheck.models.loading import load_model, load_tokenizer
from losscheck.models.real_rows import FILE

PAIRS = {
    "GPT-2": ("openai-community/gpt2", "distilbert/distilgpt2"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
TEXT = "When the storm had passed, the keeper of the lighthouse found a"


def last_rows(name: str) -> np.ndarray:
    ids = torch.tensor([load_tokenizer(name).encode(TEXT)])
    with torch.inference_mode():
        logits = load_model(name, torch.float32, torch.device("cpu"))(ids).logits[0, -2:]
    return logits.log_softmax(-1).to(torch.float16).numpy()


def main() -> None:
    rows = {
        pair: np.concatenate([last_rows(target), last_rows(draft)[:1]])
        for pair, (target, draft) in PAIRS.items()
    }
    np.savez_compressed(FILE, **rows)


if __name__ == "__main__":
    main()
