import json

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file

from losscheck.errors import UsageError
from losscheck.models.loading import ModelCopies, load_model, load_tokenizer
from tests.diagnose import lab


@pytest.fixture
def folder(tmp_path):
    lab.save(lab.target(), tmp_path)
    return tmp_path


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_folder_loads_quietly_in_each_precision(folder, capfd):
    pair = ModelCopies(str(folder), "cpu")
    assert torch.equal(pair.precise.lm_head.weight, lab.target().lm_head.weight)
    assert pair.at("bf16").dtype == torch.bfloat16
    assert pair.at("fp32") is pair.precise
    assert (pair.tokenizer, pair.eos_token_ids, pair.stored_dtype) == (None, (0,), torch.float32)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(UsageError, match="no tokenizer"):
        load_tokenizer(str(folder))


def test_pickled_weights_are_refused(folder):
    torch.save(lab.target().state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="safetensors"):
        load_model(str(folder))


def test_a_models_own_code_is_not_run_unasked(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(UsageError, match="code of its own"):
        load_model(str(folder))
    assert not (folder / "ran").exists()


def test_missing_weights_are_not_made_up(folder):
    weights = load_file(folder / "model.safetensors")
    kept = {name: value.clone() for name, value in weights.items() if name != "model.norm.weight"}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match=r"model\.norm\.weight"):
        load_model(str(folder))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_broken_file_is_refused(folder, file):
    (folder / file).write_text("{broken")
    with pytest.raises(UsageError, match="cannot load"):
        load_model(str(folder))


def test_an_encoder_is_refused(folder):
    edit_config(folder, architectures=["BertForMaskedLM"])
    with pytest.raises(UsageError, match="not a causal"):
        load_model(str(folder))


@pytest.mark.parametrize("name", ["", "./absent", "a/b/c", "no such name"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(UsageError, match="unknown model"):
        load_model(name)


def test_a_tokenizer_whose_download_was_cut_short_is_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for file in ("config.json", "tokenizer_config.json"):
        hf_hub_download("openai-community/gpt2", file, cache_dir=tmp_path)
    assert load_tokenizer("gpt2").encode("a") == [64]
