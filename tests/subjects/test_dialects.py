"""Each engine is recognised, asked in its own words, and held to its own rules."""

from dataclasses import replace

import pytest
import torch

from losscheck.errors import UsageError
from losscheck.models.toy import exact_logits
from losscheck.settings import Settings, contexts_along, probabilities
from losscheck.subjects.server import Server, ServerOptions
from tests.subjects.stand_in import StandIn, serving
from tests.subjects.test_server import generate, requests
from tests.subjects.text_servers import MlxLm, Ollama, TransformersServe
from tests.subjects.toy_language import EOS, TOY, pair

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 1.0, "frequency_penalty": 0.1}


def chances(line):
    """Of each token, by what the line itself states."""
    prompt, tokens = line.prompt_token_ids, line.token_ids
    logits = torch.from_numpy(exact_logits(TOY, [prompt + tokens])[0, len(prompt) - 1 : -1])
    p = probabilities(logits, Settings.from_mapping(line.settings), contexts_along(prompt, tokens))
    return [p[at, token].item() for at, token in enumerate(tokens)]


@pytest.mark.parametrize(
    ("stand_in", "engine", "model", "context"),
    [
        (StandIn(context=300), "vllm", "served-toy", 300),
        (StandIn("llama.cpp", context=200), "llama.cpp", "served-toy", 200),
        (Ollama(), "ollama", "toy:latest", 256),
        (MlxLm(), "mlx-lm", "default_model", None),
        (TransformersServe(), "transformers", "served-toy", None),
    ],
)
def test_an_engine_is_recognised(stand_in, engine, model, context):
    with serving(stand_in) as url:
        server = Server(url)
        assert (server.engine.name, server.form.model) == (engine, model)
        assert server.capabilities.context_length == context
        assert ("min_new_tokens" in server.capabilities.settings) == (engine == "vllm")


@pytest.mark.parametrize("stand_in", [Ollama(), MlxLm(), TransformersServe()])
def test_no_hidden_default_or_template_applies(stand_in):
    asked = requests(6, 30)
    plain = generate(StandIn(), asked)
    for line, expected in zip(generate(stand_in, asked), plain, strict=True):
        assert (line.prompt_token_ids, line.text) == (expected.prompt_token_ids, expected.text)
        if not isinstance(stand_in, TransformersServe):
            assert (line.token_ids, line.output_is_exact) == (expected.token_ids, True)
    assert any(line.token_ids[-1] == EOS for line in plain)


@pytest.mark.parametrize("stand_in", [*map(StandIn, ["vllm", "sglang", "llama.cpp"]), MlxLm()])
def test_a_line_states_its_engines_penalties_over_any_length(stand_in):
    prompt = [*range(2, 40), *[7] * 70]
    settings = Settings({EOS: -50}, temperature=0, **PENALTIES)
    request = replace(requests(1, 12)[0], prompt_token_ids=prompt, prompt=None, settings=settings)
    (line,) = generate(stand_in, [request])
    assert chances(line) == [1] * 12
    other = "vllm" if stand_in.dialect != "vllm" else "sglang"
    assert 0 in chances(line.model_copy(update={"settings": line.settings | {"order": other}}))


def test_a_server_of_no_known_engine_is_held_to_no_order():
    assert "order" not in generate(StandIn("generic"), requests(1))[0].settings


@pytest.mark.parametrize(("ignores", "possible"), [((), True), (("min_tokens",), False)])
def test_min_new_tokens_masks_the_models_own_eos(ignores, possible):
    settings = Settings({EOS: 50}, min_new_tokens=3, temperature=0)
    (line,) = generate(StandIn(ignores=ignores), [replace(requests(1)[0], settings=settings)])
    assert all(chances(line)) == possible


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llama.cpp"])
def test_no_eos_is_invented_where_the_server_ends_at_another_token(dialect):
    request = replace(requests(1)[0], settings=Settings({5: 50}))
    (line,) = generate(StandIn(dialect, ends=(EOS, 5)), [request])
    assert (line.token_ids, line.finish_reason) == ([5], "stop")


def test_one_of_several_models_is_never_guessed():
    with serving(StandIn("generic", models=("other/model", "/models/served"))) as url:
        with pytest.raises(UsageError, match=r"other/model, /models/served.*--served-model"):
            Server(url, pair=pair())
        assert Server(url, ServerOptions(model="/models/served")).form.model == "/models/served"
    with serving(StandIn("generic", models=("other/model", pair().name))) as url:
        assert Server(url, pair=pair()).form.model == pair().name


def test_tgi_is_refused_before_any_request():
    class Tgi(StandIn):
        def get(self, path):
            return (
                (200, {"router": "text-generation-router"})
                if path == "/info"
                else super().get(path)
            )

    with serving(stand_in := Tgi("generic")) as url, pytest.raises(UsageError, match="TGI"):
        Server(url)
    assert not stand_in.requests


def test_the_budget_goes_by_its_other_name_where_max_tokens_is_refused():
    stand_in = StandIn("generic", refuses=("max_tokens",))
    generate(stand_in, requests(1, 5))
    assert stand_in.requests[-1][1]["max_completion_tokens"] == 5
