import itertools

import pytest
import torch

from losscheck.errors import UsageError
from losscheck.models.precision import rounded_copy, without_tf32
from losscheck.models.scoring import score
from losscheck.models.toy import toy_model
from tests.diagnose import lab

SEQUENCES = [([3], [4, 5, 6]), ([7, 8], []), ([9] * 30, list(range(1, 21))), ([2, 1], [5, 9])] * 2


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "cohere", "mamba", "toy"])
@pytest.mark.parametrize("sizes", [{}, {"batch_tokens": 40, "chunk_rows": 7}])
def test_chunks_add_up_to_the_models_own_logits(kind, sizes):
    model = toy_model(50) if kind == "toy" else lab.build(kind)
    chunks = list(score(model, iter(SEQUENCES), **sizes))
    places = [(c.sequence, c.start + row) for c in chunks for row in range(len(c.logits))]
    assert places == [(n, i) for n, (_, tokens) in enumerate(SEQUENCES) for i in range(len(tokens))]
    expected = [
        model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        for prompt, tokens in SEQUENCES
    ]
    found = torch.cat([chunk.logits for chunk in chunks])
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_head_never_makes_more_than_a_chunk_of_an_endless_stream(kind):
    model, rows = lab.build(kind), []
    model.lm_head.register_forward_hook(lambda _, __, out: rows.append(out.shape[:-1].numel()))
    endless = itertools.repeat(([1], [2] * 100))
    assert len(list(itertools.islice(score(model, endless, chunk_rows=9), 50))) == 50
    assert max(rows) == 9


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_fast_low_precision_errs_as_much_as_torchs_own_kernels(kind):
    model, sequences = lab.build(kind), [(row[:1], row[1:]) for row in lab.prompts(8, 40)]

    def logits(one, **options):
        return torch.cat([chunk.logits for chunk in score(one, sequences, **options)])

    low_precision, precise = rounded_copy(model, torch.bfloat16), logits(model)
    native = logits(lab.build(kind).to(torch.bfloat16))
    assert 0.8 < (logits(low_precision) - precise).std() / (native - precise).std() < 1.25
    unrounded = logits(low_precision, unrounded=True)
    assert torch.equal(unrounded.bfloat16().float(), logits(low_precision))
    assert not torch.equal(unrounded, logits(low_precision))


@pytest.mark.parametrize(
    ("sequence", "phrase"),
    [(([], [1]), "empty"), (([1], [-1]), "vocabulary"), (([1], [1] * 257), "context")],
)
def test_what_the_model_cannot_read_is_refused(sequence, phrase):
    with pytest.raises(UsageError, match=phrase):
        list(score(lab.target(), [sequence]))


def test_tf32_is_off_inside_and_restored_after():
    matmul = torch.backends.cuda.matmul
    with without_tf32():  # undoes the next line
        matmul.fp32_precision = "tf32"
        with without_tf32():
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "tf32"
