import copy

import pytest
from transformers import GenerationConfig

from tests.diagnose import lab
from tests.subjects import toy_language


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A model with no tokenizer."""
    return lab.save(lab.target(), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def speaking(tmp_path_factory):
    """The stand-in server's model, with its tokenizer."""
    path, pair = tmp_path_factory.mktemp("toy"), toy_language.pair()
    pair.tokenizer.save_pretrained(path)
    model = copy.deepcopy(pair.precise)
    model.generation_config = GenerationConfig(eos_token_id=toy_language.EOS)
    return lab.save(model, path)


@pytest.fixture
def judge(tmp_path, folder):
    """Diagnose two lists of transcript lines."""

    def judge(baseline, candidate, *flags, model=folder):
        return lab.run(
            *("--baseline", lab.write(tmp_path / "a.jsonl", baseline)),
            *("--candidate", lab.write(tmp_path / "b.jsonl", candidate)),
            *(("--model", model) if model else ()),
            *flags,
        )

    return judge
