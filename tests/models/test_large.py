"""One copy of the weights, wherever it is kept, gives the float32 model's logits."""

import copy
import gc
import json
import shutil
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from typer.testing import CliRunner

import losscheck
from losscheck.cli.main import app
from losscheck.errors import UsageError
from losscheck.models import placement, precision
from losscheck.models.compat import dtype_keyword
from losscheck.models.loading import Loading, ModelCopies, quiet_transformers
from losscheck.models.placement import Memory, parse_size
from losscheck.models.scoring import score
from losscheck.models.weights import StoredWeight, is_spread
from tests.diagnose import lab
from tests.models.checkpoints import TEXT, assert_same, build, logits, own_logits, save

pytestmark = pytest.mark.usefixtures("as_if_large")

BF16 = dtype_keyword(torch.bfloat16)
CAP = "70kB"  # more than any one weight here, and under half of any model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(build("llama"), tmp_path_factory.mktemp("llama"))


def capped(folder, cap=CAP):
    return ModelCopies(folder, "cpu", Loading(memory=Memory(cap)))


def held_bytes(*models):
    """What their weights take in memory, counting shared ones once."""
    tensors = (
        w.source if isinstance(w, StoredWeight) else w for m in models for w in m.parameters()
    )
    return sum({t.data_ptr(): t.nbytes for t in tensors if isinstance(t, torch.Tensor)}.values())


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen3_moe", "mamba", "gemma3_text"])
@pytest.mark.parametrize("spread", [False, True])
def test_stored_weights_give_the_float32_models_logits(kind, spread, tmp_path):
    # Gemma 3 ties its head, and scales by a root of 72, which bfloat16 cannot hold.
    model = build(kind, **TEXT | {"hidden_size": 72})
    cap = max(weight.numel() for weight in model.parameters()) * 2 if spread else None
    copies = capped(save(model, tmp_path), cap)
    assert_same(copies.precise, model)
    assert is_spread(copies.precise) == spread
    with quiet_transformers():
        native = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **BF16)
    ours, theirs = (
        each - own_logits(model) for each in (logits(copies.at("bf16")), own_logits(native))
    )
    assert 0.5 < ours.abs().median() / theirs.abs().median() < 2


def test_every_precision_shares_one_copy(llama):
    copies, count = ModelCopies(llama, "cpu"), build("llama").num_parameters()
    assert 2 * count <= held_bytes(*map(copies.at, ("fp32", "bf16", "fp16"))) < 2.05 * count
    assert held_bytes(capped(llama).precise) <= parse_size(CAP)


def test_inference_mode_makes_no_second_copy(llama):
    with torch.inference_mode():
        copies = ModelCopies(llama, "cpu")
        models = [copies.precise, precision.light_copy(copies.precise), capped(llama).precise]
        assert held_bytes(*models[:2]) < 2.05 * build("llama").num_parameters()
    for model in models:
        assert_same(model, build("llama"))


def test_a_target_and_its_draft_share_the_cap(llama):
    target = capped(llama, "200kB")  # either would fit alone
    draft = ModelCopies(llama, "cpu", target.loading.for_draft())
    assert held_bytes(target.precise, draft.precise) <= 200_000
    assert (is_spread(target.precise), is_spread(draft.precise)) == (False, True)


def test_a_model_larger_than_the_free_memory_is_spread_unasked(llama, monkeypatch):
    monkeypatch.setattr(placement, "free_memory", lambda place: 150_000)
    model = ModelCopies(llama, "cpu").precise
    assert is_spread(model)
    assert_same(model, build("llama"))


@pytest.mark.parametrize("wide", ["norm.weight", "lm_head.weight", "weight"])
def test_what_is_stored_wider_than_the_config_says_is_not_rounded(wide, tmp_path):
    model = build("llama")
    for name, weight in model.named_parameters():
        weight *= 1.003 if name.endswith(wide) else 1
    folder = save(model, tmp_path, lambda n, w: {n: w if n.endswith(wide) else w.bfloat16()})
    assert_same(ModelCopies(folder, "cpu").precise, model)
    assert_same(capped(folder).precise, model)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])  # Gemma 2 caps its logits
def test_many_generations_pass_through_a_layer_while_it_is_loaded(kind, tmp_path):
    model = capped(save(build(kind), tmp_path)).precise
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.source = Mock(wraps=weight.source)
    sequences = [(row[:5], row[5 : 30 + n % 9]) for n, row in enumerate(lab.prompts(100, 40))]
    assert len(list(score(model, sequences, chunk_rows=64))) > 100
    assert weight.source.call_count == 1


@pytest.mark.parametrize(("temperature", "verdict"), [(1.0, "pass"), (1.5, "fail")])
def test_an_audit_has_the_same_verdict_under_a_cap(llama, tmp_path, temperature, verdict):
    generator = torch.Generator().manual_seed(0)

    def draw(logits, *_):
        return (logits / temperature).softmax(-1).multinomial(1, generator=generator)[:, 0]

    lines = lab.decode(build("llama"), lab.prompts(150, 2), 12, draw)
    path = lab.write(
        tmp_path / "a.jsonl", [line | {"settings": {"temperature": 1}} for line in lines]
    )
    whole, spread = (losscheck.audit(path, model=llama, max_memory=cap) for cap in (None, CAP))
    assert whole.verdict == spread.verdict == verdict
    assert [f.verdict for f in whole.findings] == [f.verdict for f in spread.findings]
    assert spread.options["max_memory"] == 70_000


def test_a_spread_model_decodes_and_is_diagnosed(llama, tmp_path):
    lines = lab.decode(build("llama"), lab.prompts(2), 6)
    path = lab.write(tmp_path / "a.jsonl", lines)
    options = {"model": llama, "dtype": "float32", "max_memory": CAP}
    report = losscheck.diagnose(baseline=path, candidate="reference", **options)
    assert (report.verdict, report.divergences) == ("pass", [])


def test_a_decoder_gets_ordinary_weights_where_there_is_room(llama):
    assert not precision.converted_size(ModelCopies(llama, "cpu").runnable("float32"))
    tight = capped(llama, "200kB").runnable("float32")
    with pytest.raises(RuntimeError, match="cannot be changed"):
        tight.lm_head.weight.mul_(2)
    with torch.inference_mode():
        assert torch.equal(tight.lm_head.weight.t(), build("llama").lm_head.weight.T)


def test_the_flags_reach_the_loader(llama, tmp_path):
    path = lab.write(tmp_path / "a.jsonl", lab.decode(build("llama"), lab.prompts(1), 2))
    for command in (["audit", path], ["diagnose", "--baseline", path, "--candidate", path]):
        for flags, phrase in {
            ("--max-memory", "1kB"): "cannot fit in --max-memory, 1 kB",
            ("--revision", "v2"): "is a folder",
            ("--adapter", llama): "has no adapter_model.safetensors",
        }.items():
            words = [*map(str, command), "--model", llama, "--trust-remote-code", *flags]
            lab.assert_refused(CliRunner().invoke(app, words), phrase)


@pytest.mark.parametrize("dispatched", [False, True])
def test_a_model_in_memory_is_neither_copied_nor_changed(llama, tmp_path, dispatched):
    places = {"device_map": "auto", "max_memory": {"cpu": 130_000}, "offload_folder": tmp_path}
    with quiet_transformers():
        load = transformers.AutoModelForCausalLM.from_pretrained
        model = load(llama, **BF16, **places if dispatched else {}).train()

    def state():
        modules = [(type(m), m.training, len(m._forward_hooks), *vars(m)) for m in model.modules()]
        return modules, [(w.dtype, w.device, w.requires_grad) for w in model.parameters()]

    before, given, config = state(), own_logits(model), copy.deepcopy(model.config)
    copies = ModelCopies.of(model)
    expected = build("llama")
    assert_same(copies.precise, expected)
    assert is_spread(copies.precise) == dispatched
    assert held_bytes(copies.precise, copies.at("fp16")) < 2.05 * expected.num_parameters()
    assert (state(), model.config) == (before, config)
    assert torch.equal(own_logits(model), given)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=2, **sizes).save_pretrained(
        tmp_path
    )
    with pytest.raises(UsageError, match=r"--max-memory, 1 GB: .*embed_tokens.* 2\.1 GB"):
        _ = capped(str(tmp_path), "1GB").precise


def test_a_download_that_the_disk_cannot_hold_is_not_begun(hub_cache):
    folder = hub_cache("main")
    build("llama").config.save_pretrained(folder)
    index = {"metadata": {"total_size": 9e17}, "weight_map": {"a": "model-1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UsageError, match=r"cannot fit on the disk.*HF_HOME"):
        _ = ModelCopies("some/model", "cpu").precise


def test_converted_weights_need_room_on_the_disk_and_are_removed(tmp_path, monkeypatch):
    folder, scratch = save(build("qwen3_moe"), tmp_path / "model"), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    model = capped(folder, "200kB").precise
    gc.collect()
    assert logits(model).isfinite().all() and any(scratch.glob("*/*.safetensors"))
    del model
    gc.collect()
    assert not any(scratch.glob("losscheck-*"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match=r"cannot fit.*1 kB free.*TMPDIR"):
        _ = capped(folder, "200kB").precise


@pytest.mark.parametrize(
    ("size", "count"), [("1GB", 10**9), ("1.5 gib", 3 * 2**29), ("800M", 8 * 10**8), (1e9, 10**9)]
)
def test_a_size_is_read(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize("size", ["", "lots", "-1GB", "0", 0, "1XB", float("nan"), True])
def test_a_bad_size_is_refused_before_any_work(size):
    with pytest.raises(UsageError, match="--max-memory takes a size"):
        losscheck.audit("absent.jsonl", model="./absent", max_memory=size)
