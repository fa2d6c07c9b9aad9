import gguf
import numpy as np
import pytest
import torch

from losscheck.models.loading import load_model
from losscheck.models.scoring import score
from losscheck.probes import write_probe
from losscheck.probes.families import FAMILIES, checkpoint
from losscheck.probes.forward import Network
from losscheck.probes.heads import eagle3_head
from losscheck.probes.tokens import EOS_ID, EOS_SWITCH_ID, LETTER_IDS, LETTERS, LIVE_IDS


@pytest.fixture(scope="module", params=FAMILIES)
def probe(request, tmp_path_factory):
    return write_probe(tmp_path_factory.mktemp("probe"), request.param)


def letters(count, seed=0):
    return np.random.default_rng(seed).choice(LETTER_IDS, count).tolist()


def all_logits(model, sequences):
    return torch.cat([chunk.logits for chunk in score(model, sequences)])


def logits(model, sequences):
    return all_logits(model, sequences)[:, LIVE_IDS]


def in_transformers(probe, role="target", dtype="float32"):
    return load_model(str(probe.paths[role]), dtype)


SEQUENCES = [
    (letters(1), letters(40, 1)),
    (letters(290, 2), letters(200, 3)),
    ([*b"Hi~"], [97] * 9),
]


def test_the_fast_pass_gives_what_transformers_gives_in_float64(probe):
    copies = probe.copies()
    for role, ours in {"target": copies, "draft": copies.draft}.items():
        theirs = in_transformers(probe, role).double()
        if probe.family == "moe":
            theirs.set_experts_implementation("eager")  # the default kernel has no float64
        # transformers keeps its norms and sines in float32, which moves a logit by about 3e-5.
        assert (logits(ours.precise, SEQUENCES) - logits(theirs, SEQUENCES)).abs().max() < 2e-4


def test_no_distance_was_cut_from_the_first_layer_that_matters():
    ids, network = torch.tensor([letters(8192)]), Network(checkpoint("attention"))
    (name, reach), x = network.layers[0], network.embedding(ids)
    near, whole = (network.block(name, x, 8192 - 64, limit) for limit in (reach, None))
    assert (near - whole).abs().max() < 1e-12


def test_a_kept_prefix_changes_nothing(probe):
    shared, source = letters(1300), checkpoint(probe.family)
    warm = Network(source)
    for ids in (shared, shared[:1100] + letters(90, 1), shared[:900], letters(600, 2)):
        row, first = torch.tensor([ids]), len(ids) - 88
        assert (warm.states(row, first) - Network(source).states(row, first)).abs().max() < 1e-12


def test_the_half_precision_copy_rounds_about_as_much_as_transformers(probe):
    copies = probe.copies()
    exact = logits(copies.precise, SEQUENCES)[:, :-1]
    ours, real = (
        (logits(model, SEQUENCES)[:, :-1] - exact).std(1).mean()
        for model in (copies.at("bfloat16"), in_transformers(probe, dtype="bfloat16"))
    )
    assert 0.8 < ours / real < 1.25


def test_a_wrong_recent_token_and_a_wrong_distant_block_show_above_rounding(probe):
    copies, prompt, tokens = probe.copies(), letters(2048), letters(128, 1)
    exact = logits(copies.precise, [(prompt, tokens)])[:, :-1]

    def move(model, start=0, wrong=()):
        changed = [*prompt[:start], *wrong, *prompt[start + len(wrong) :]]
        return (logits(model, [(changed, tokens)])[:, :-1] - exact).std(1).max()

    rounding = move(copies.at("bfloat16"))
    assert move(copies.precise, 2046, [prompt[2046] % 16 + 98]) > 10 * rounding
    assert move(copies.precise, 512, letters(16, 2)) > 4 * rounding


def test_the_switch_turns_the_eos_on_from_any_distance(probe):
    model, prompt, tokens = probe.copies().precise, letters(3000), letters(100, 1)
    off, on = (
        all_logits(model, [([first, *prompt], tokens)]).softmax(1)
        for first in (LETTER_IDS[0], EOS_SWITCH_ID)
    )
    assert off[:, EOS_ID].max() < 1e-9
    assert 0.02 < on[:, EOS_ID].mean() < 0.1
    assert on[:, LIVE_IDS].sum(1).min() > 1 - 1e-6


def test_text_is_ids(probe):
    copies = probe.copies("bfloat16")
    assert copies.tokenizer(LETTERS)["input_ids"] == list(LETTER_IDS)
    assert copies.eos_token_ids == (copies.tokenizer.eos_token_id,) == (EOS_ID,)
    assert copies.stored_dtype == torch.bfloat16


def test_half_precision_holds_every_weight_exactly(probe):
    for weight in map(torch.from_numpy, checkpoint(probe.family).weights.values()):
        assert weight.equal(weight.bfloat16().float())
        assert weight.equal(weight.half().float())


def test_every_tensor_has_a_name_in_gguf(probe):
    for path in probe.directory.glob("*.gguf"):
        names = [tensor.name for tensor in gguf.GGUFReader(path).tensors]
        assert {n.split(".")[0] for n in names} == {"blk", "token_embd", "output", "output_norm"}
        assert any("nextn" in name for name in names) == (path == probe.paths.get("mtp_gguf"))


def test_a_smaller_window_is_read_to_its_edge():
    network = Network(checkpoint("window", window=8))
    ids = torch.tensor([letters(60)])
    early = network.early_layers(ids)[0, -1]

    def move(back):
        changed = ids.index_fill(1, torch.tensor(59 - back), ord("x"))
        return (network.early_layers(changed)[0, -1] - early).abs().max()

    assert move(7) > 0.1 > 0.01 > move(9)


def mtp_step(target):
    def step(embedded, state):
        parts = {"embedding": embedded, "hidden": state}
        normed = [target.norm(f"mtp.pre_fc_norm_{name}", x) for name, x in parts.items()]
        x = target.block("mtp.layers.0", target.linear("mtp.fc", torch.cat(normed, -1)))
        state = target.norm("mtp.norm", x)
        return target.linear("lm_head", state)[..., LETTER_IDS], state

    return step, lambda state: state


def eagle3_step(target):
    source, head = eagle3_head(), Network(checkpoint("eagle3"))
    head.weights = {
        k.removesuffix(".weight"): torch.tensor(v).double() for k, v in source.weights.items()
    }
    rows = np.isin(np.arange(32) + source.weights["d2t"], LETTER_IDS)

    def step(embedded, state):
        parts = {"input_layernorm": embedded, "hidden_norm": state}
        normed = torch.cat([head.norm(f"midlayer.{name}", x) for name, x in parts.items()], -1)
        x = state + head.attention("midlayer.self_attn", normed, 0, None)
        x = x + head.mlp("midlayer.mlp", head.norm("midlayer.post_attention_layernorm", x))
        return head.linear("lm_head", head.norm("norm", x))[..., rows], x

    return step, lambda state: head.linear("fc", state.repeat(1, 1, 3))


@pytest.mark.parametrize(("family", "build"), [("hybrid", mtp_step), ("eagle3", eagle3_step)])
def test_a_head_fed_its_own_state_keeps_guessing_the_best_token(family, build):
    target, ids = Network(checkpoint(family)), torch.tensor([letters(600)])
    states, (step, start) = target.states(ids), build(target)
    best, state = target.linear("lm_head", states)[..., LETTER_IDS].argmax(-1), start(states)
    for ahead in (1, 2, 3):
        guess, state = step(target.embedding(ids[:, ahead:]), state[:, :-1])
        assert 0.33 < (guess.argmax(-1) == best[:, ahead:]).double().mean() < 0.9  # chance: 0.06
