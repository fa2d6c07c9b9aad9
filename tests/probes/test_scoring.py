import numpy as np
import pytest
import torch

from losscheck.models.loading import load_model
from losscheck.models.scoring import score
from losscheck.probes import write_probe
from losscheck.probes.families import FAMILIES
from losscheck.probes.tokens import EOS_ID, LETTER_IDS, LETTERS, LIVE_IDS


@pytest.fixture(scope="module", params=FAMILIES)
def probe(request, tmp_path_factory):
    return write_probe(tmp_path_factory.mktemp("probe"), request.param)


def letters(count, seed=0):
    return np.random.default_rng(seed).choice(LETTER_IDS, count).tolist()


def logits(model, sequences, **options):
    return torch.cat([chunk.logits for chunk in score(model, sequences, **options)])[:, LIVE_IDS]


SEQUENCES = [
    (letters(1), letters(40, 1)),
    (letters(290, 2), letters(200, 3)),
    ([*b"Hi~"], [97] * 9),
]


def test_the_fast_pass_gives_what_transformers_gives(probe):
    copies = probe.copies()
    for role, ours in {"target": copies, "draft": copies.draft}.items():
        theirs = load_model(str(probe.paths[role]))
        assert (logits(ours.precise, SEQUENCES) - logits(theirs, SEQUENCES)).abs().max() < 1e-3


def test_the_half_precision_copy_rounds_about_as_much_as_transformers(probe):
    copies, theirs = probe.copies(), load_model(str(probe.paths["target"]), "bfloat16")
    exact = logits(copies.precise, SEQUENCES)[:, :-1]
    ours, real = (
        (logits(model, SEQUENCES)[:, :-1] - exact).std(1).mean()
        for model in (copies.at("bfloat16"), theirs)
    )
    assert 0.8 < ours / real < 1.25


def test_text_is_ids(probe):
    copies = probe.copies("bfloat16")
    assert copies.tokenizer(LETTERS)["input_ids"] == list(LETTER_IDS)
    assert copies.eos_token_ids == (copies.tokenizer.eos_token_id,) == (EOS_ID,)
    assert copies.stored_dtype == torch.bfloat16
