"""The kinds of checkpoint that people serve, each against weights worked out here."""

import json

import peft
import pytest
import torch

import losscheck
from losscheck.errors import UsageError
from losscheck.models import weights
from losscheck.models.loading import Loading, ModelCopies, load_model
from losscheck.models.placement import Memory
from tests.diagnose import lab
from tests.models.checkpoints import TEXT, assert_same, build, logits, own_logits, save

pytestmark = pytest.mark.usefixtures("as_if_large")

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_EYE |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_QWEN_EYE = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN = {
    "text_config": TEXT | {"rope_parameters": _SECTIONS},
    "vision_config": _QWEN_EYE | {"out_hidden_size": 64, "patch_size": 2},
}
WRAPPERS = {
    "llava": {"text_config": TEXT, "vision_config": _EYE},
    "mistral3": {"text_config": TEXT, "vision_config": _EYE},
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN | {"vision_config": _QWEN["vision_config"] | {"num_position_embeddings": 4}},
}


def both_ways(folder, cap="70kB", **options):
    """The float32 model, whole in memory and spread."""
    loadings = (Loading(memory=Memory(each), **options) for each in (None, cap))
    models = [ModelCopies(str(folder), "cpu", loading).precise for loading in loadings]
    assert [weights.is_spread(model) for model in models] == [False, True]
    return models


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_vision_language_wrapper_is_its_language_model(kind, tmp_path):
    fields = json.loads(json.dumps(WRAPPERS[kind]))  # transformers changes what it is given
    model = build(kind, "AutoModelForImageTextToText", **fields)
    for loaded in both_ways(save(model, tmp_path / "model")):
        assert_same(loaded, model)
    path = lab.write(tmp_path / "a.jsonl", lab.decode(model, lab.prompts(1), 4))
    options = {"model": tmp_path / "model", "dtype": "float32"}
    report = losscheck.diagnose(baseline=path, candidate="reference", **options)
    assert (report.verdict, report.divergences) == ("pass", [])


def _compressed(strategy):
    numbers = {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": numbers}},
        "ignore": ["lm_head"],
    }


# For each format: its config, the name of a scale, and the block that shares one.
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FORMATS = {
    "blocks": (_FP8 | {"weight_block_size": [32, 32]}, "_scale_inv", lambda shape: (32, 32)),
    "one scale": (_FP8, "_scale", lambda shape: shape),
    "compressed": (_compressed("channel"), "_scale", lambda shape: (1, shape[1])),
}


def save_fp8(model, folder, format, suffix=None):
    """Also saves in folder/plain what the quantised weights stand for."""
    config, usual, block_of = FORMATS[format]

    def parts(weight):
        rows, columns = block_of(weight.shape)
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scale = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(FP8).max
        return (blocks / scale).to(FP8), scale

    def quantised(name, weight):
        if not name.endswith("_proj.weight"):
            return {name: weight.bfloat16()}
        numbers, scale = parts(weight)
        scale = scale.reshape(()) if format == "one scale" else scale[:, 0, :, 0]
        return {name: numbers.reshape(weight.shape), name + (suffix or usual): scale}

    def undone(name, weight):
        if not name.endswith("_proj.weight"):
            return {name: weight}
        numbers, scale = parts(weight)
        return {name: (numbers.float() * scale).reshape(weight.shape)}

    save(model, folder / "plain", undone)
    return save(model, folder, quantised, quantization_config=config)


@pytest.mark.parametrize(
    ("kind", "format"), [*(("llama", format) for format in FORMATS), ("qwen3_moe", "blocks")]
)
def test_fp8_is_dequantised(kind, format, tmp_path):
    folder = save_fp8(build(kind), tmp_path, format)
    expected = load_model(str(tmp_path / "plain"))
    for loaded in both_ways(folder, "300kB", exact=True):
        assert_same(loaded, expected)
    for weight in expected.parameters():
        weight.copy_(weight.bfloat16())
    assert_same(ModelCopies(folder, "cpu").precise, expected)


def test_a_scale_is_never_left_out(tmp_path):
    folder = save_fp8(build("llama"), tmp_path, "blocks", suffix="_scale_2")
    with pytest.raises(UsageError, match="cannot be undone"):
        load_model(folder)


def test_another_quantisation_is_refused_by_name(tmp_path):
    folder = save(build("llama"), tmp_path, quantization_config={"quant_method": "modelopt"})
    with pytest.raises(UsageError, match=r"modelopt.*--logit-tolerance"):
        load_model(folder)


def test_mxfp4_is_dequantised(tmp_path):
    model = build("gpt_oss", **TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2})
    generator, packed = torch.Generator().manual_seed(0), {}
    for name, weight in model.named_parameters():
        if name.endswith("_proj"):  # [experts, inputs, outputs], in blocks of 32 inputs
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
            powers = torch.randint(-6, -3, codes.shape[:-1], generator=generator)
            weight.copy_((E2M1[codes] * 2.0 ** powers[..., None]).flatten(2).mT)
            blocks = codes[..., ::2] | codes[..., 1::2] << 4
            packed[name] = {
                f"{name}_blocks": blocks.byte(),
                f"{name}_scales": (powers + 127).byte(),
            }

    def quantised(name, weight):
        return packed.get(name, {name: weight.bfloat16()})

    folder = save(model, tmp_path, quantised, quantization_config={"quant_method": "mxfp4"})
    for loaded in both_ways(folder, "100kB"):
        assert_same(loaded, model)


@pytest.fixture
def tuned(tmp_path):
    """A model with its adapter, saved in tmp_path/base and tmp_path/adapter."""
    model = build("gemma2")  # which caps its logits after the head
    model.name_or_path = save(model, tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    return model


def test_an_adapter_is_applied_however_it_is_given(tuned, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    for loaded in (*both_ways(base, adapter=adapter), ModelCopies(str(adapter)).precise):
        assert_same(loaded, tuned)
    change = (own_logits(tuned) - logits(load_model(str(base)))).std()
    assert (logits(ModelCopies(str(adapter)).at("bf16")) - own_logits(tuned)).std() < change / 10
    tuned.save_pretrained(base)
    assert_same(ModelCopies(str(base)).precise, tuned)
    assert_same(ModelCopies.of(tuned.train()).precise, tuned.eval())


def test_an_adapter_decides_which_rollouts_are_the_models(tuned, tmp_path):
    ids = torch.tensor(lab.prompts(8, 30))
    values = (
        tuned(input_ids=ids).logits[:, 3:-1].log_softmax(-1).gather(2, ids[:, 4:, None])[..., 0]
    )
    step = {"token_ids": ids[:, 4:], "prompt_token_ids": ids[:, :4], "dtype": "float32"}
    step |= {"model": tmp_path / "base", "max_memory": "70kB", "temperature": 1}
    adapters = (tmp_path / "adapter", None)
    reports = [losscheck.check_rollouts(values, values, adapter=each, **step) for each in adapters]
    assert [report.verdict for report in reports] == ["pass", "fail"]


def test_a_pickled_adapter_or_one_for_another_model_is_refused(tuned, tmp_path):
    shallow = build("qwen3", **TEXT | {"num_hidden_layers": 1})
    with pytest.raises(UsageError, match="not for this model"):
        both_ways(save(shallow, tmp_path / "other"), adapter=tmp_path / "adapter")
    tuned.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(UsageError, match="only safetensors"):
        load_model(str(tmp_path / "pickled"))
    with pytest.raises(UsageError, match="--adapter needs --model"):
        losscheck.audit("plain", model=lab.target(), adapter=tmp_path / "adapter")


def test_a_revision_is_read_from_the_hubs_cache(hub_cache):
    models = {"main": lab.build(), "step-100": lab.build(seed=1)}
    for revision, model in models.items():
        lab.save(model, hub_cache(revision))
    for revision, model in ((None, models["main"]), ("step-100", models["step-100"])):
        assert_same(ModelCopies("some/model", "cpu", Loading(revision=revision)).precise, model)
    with pytest.raises(UsageError, match="at revision 'step-200'"):
        both_ways("some/model", revision="step-200")
    with pytest.raises(UsageError, match="is a folder"):
        both_ways(hub_cache("main"), revision="main")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = -output.logits
        return output
"""


def test_a_models_own_code_runs_behind_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    folder = save(build("llama"), tmp_path / "own", model_type="own", auto_map=classes)
    (tmp_path / "own" / "own.py").write_text(OWN_CODE)
    with pytest.raises(UsageError, match="--trust-remote-code"):
        load_model(folder)
    for loaded in both_ways(folder, trust_remote_code=True):
        torch.testing.assert_close(-logits(loaded), own_logits(build("llama")), atol=1e-4, rtol=0)


@pytest.mark.parametrize("vocabulary", [lab.VOCABULARY - 8, lab.VOCABULARY + 24])
def test_a_draft_with_a_padded_vocabulary_drafts_and_is_judged(vocabulary, tmp_path):
    path = lab.write(tmp_path / "a.jsonl", lab.decode(lab.target(), lab.prompts(2), 8))
    models = {
        "model": lab.save(lab.target(), tmp_path / "target"),
        "draft": lab.save(lab.build(vocabulary=vocabulary), tmp_path / "draft"),
    }
    report = losscheck.diagnose(baseline=path, candidate="reference", dtype="float32", **models)
    assert (report.verdict, report.divergences) == ("pass", [])
    line = {"prompt_token_ids": [199], "token_ids": [198, 3], "settings": {"temperature": 1}}
    assert losscheck.audit(lab.write(path, [line]), **models).verdict == "inconclusive"
