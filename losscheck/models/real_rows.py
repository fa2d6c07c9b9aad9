"""Rows of logits recorded from real models, for scenarios at a real vocabulary size."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FILE = Path(__file__).with_name("real_rows.npz")
NAMES = ("GPT-2", "SmolLM2")


def real_rows(name: str) -> NDArray:
    """Logits `[3, V]`: the target at two successive positions, then its draft at the first.

    The drafts are DistilGPT-2 for GPT-2, and SmolLM2-135M for SmolLM2-360M.
    """
    with np.load(FILE, allow_pickle=False) as stored:
        rows = stored[name].astype(np.float64)
    # Storing them in float16 made ties that the models did not have. This breaks them again.
    return rows + np.random.default_rng(0).uniform(-(2.0**-9), 2.0**-9, rows.shape)
