"""A Phi-3 whose short factors reach 32 tokens, and differ widely from its long ones."""

import functools

import pytest
import torch
import transformers

from losscheck import audit, diagnose
from losscheck.judges.results import Results
from losscheck.judges.rotary import fit_rotary_factors
from losscheck.models.loading import ModelCopies, quiet_transformers
from losscheck.models.scoring import score
from tests.diagnose import lab

SHORT, LONG = [1.0] * 8, [8.0] * 8


@functools.cache
def phi3(always_long=False):
    factors = {"short_factor": LONG if always_long else SHORT, "long_factor": LONG}
    with torch.random.fork_rng(), quiet_transformers():
        torch.manual_seed(0)
        config = transformers.Phi3Config(
            **lab.SIZES["llama"],
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
            vocab_size=lab.VOCABULARY,
            initializer_range=0.3,
            max_position_embeddings=256,
            original_max_position_embeddings=32,
            rope_scaling={"type": "longrope", **factors},
        )
        return transformers.Phi3ForCausalLM(config).eval().requires_grad_(False)


def test_each_row_is_what_its_own_prefix_gives():
    (ids,) = lab.prompts(1, 40)
    sequences = [(ids[:4], ids[4:32]), (ids[:4], ids[4:35]), (ids[:36], ids[36:])]
    scored = torch.cat([chunk.logits for chunk in score(phi3(), sequences)])
    ends = [len(prompt) + index for prompt, tokens in sequences for index in range(len(tokens))]
    alone = [phi3()(input_ids=torch.tensor([ids[:end]])).logits[0, -1] for end in ends]
    torch.testing.assert_close(scored, torch.stack(alone), atol=1e-3, rtol=0)


@pytest.mark.parametrize("always_long", [False, True])
@pytest.mark.parametrize(("strays", "verdict"), [({}, "pass"), ({7: 2.0}, "fail")])
def test_a_file_is_judged_by_the_factors_that_fit_it(tmp_path, always_long, strays, verdict):
    lines = lab.decode(phi3(always_long), lab.prompts(12), 12, lab.straying(strays))
    path, options = lab.write(tmp_path / "a.jsonl", lines), {"model": phi3(), "dtype": "float32"}
    for report in audit(path, **options), diagnose(baseline=path, candidate=path, **options):
        assert report.verdict == verdict
        assert any("long factors" in note for note in report.notes) == always_long


@pytest.mark.parametrize(
    ("engine", "context", "always_long", "warns"),
    [("vllm", 256, True, False), ("llama.cpp", 32, False, False), ("sglang", 256, False, True)],
)
def test_a_server_is_judged_by_its_engines_rule(engine, context, always_long, warns):
    results, ids = Results(), torch.tensor(lab.prompts(1, 9))
    fitted = fit_rotary_factors(ModelCopies.of(phi3()), results, engine=engine, context=context)
    torch.testing.assert_close(fitted.precise(ids).logits, phi3(always_long)(ids).logits)
    assert [finding.verdict for finding in results.findings] == ["warning"] * warns
    assert not torch.allclose(phi3()(ids).logits, phi3(True)(ids).logits)
