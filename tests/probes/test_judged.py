import pytest
import torch

from losscheck import Generation, write_probe
from losscheck.judges.greedy.alone import judge_greedy
from losscheck.models.loading import load_model
from losscheck.probes.tokens import LETTER_IDS
from losscheck.report import worst


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_greedy_outputs_pass_and_fail_after_one_wrong_block(tmp_path, dtype):
    probe = write_probe(tmp_path)
    engine = load_model(str(probe.paths["target"]), dtype)
    torch.manual_seed(0)
    prompts = torch.tensor(LETTER_IDS)[torch.randint(len(LETTER_IDS), (4, 600))]

    def verdict(read):
        outputs = engine.generate(read, max_new_tokens=128, do_sample=False, pad_token_id=0)
        lines = [
            Generation(prompt_token_ids=prompt, token_ids=output[600:], settings={"temperature": 0})
            for prompt, output in zip(prompts.tolist(), outputs.tolist(), strict=True)
        ]
        results = judge_greedy(lines, probe.copies(dtype), dtype=dtype)
        return worst(finding.verdict for finding in results.findings)

    wrong = prompts.clone()
    wrong[0, 64:80] = prompts[1, 64:80]
    assert (verdict(prompts), verdict(wrong)) == ("pass", "fail")
