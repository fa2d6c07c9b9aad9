"""Our requests and the stand-in's replies, held to vLLM's own classes. Run by engines/vllm.sh."""

from dataclasses import replace

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.openai.completion.protocol import CompletionRequest, CompletionResponse

from losscheck.settings import Settings
from losscheck.subjects import dialects
from losscheck.subjects.replies import parse_reply
from losscheck.subjects.source import Request
from tests.subjects.stand_in import StandIn

CLASSES = {
    dialects.COMPLETIONS: (CompletionRequest, CompletionResponse),
    dialects.CHAT: (ChatCompletionRequest, ChatCompletionResponse),
}
PLAIN = Request([5, 6, 7], Settings(), 4, prompt="the cat", seed=3, top_logprobs=5)
EVERYTHING = Settings(
    logit_bias={4: 1.0},
    repetition_penalty=1.1,
    presence_penalty=0.2,
    frequency_penalty=0.3,
    min_new_tokens=2,
    temperature=0.7,
    top_k=9,
    top_p=0.9,
    min_p=0.01,
    eos_token_ids=[1],
)
# What a model's generation config could put in the place of a setting that is left out.
DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3}


def body_for(request, route):
    form = dialects.first_form("vllm", "served-toy", chat=route == dialects.CHAT)
    return dialects.body_for(request, form)


@pytest.mark.parametrize("route", CLASSES)
@pytest.mark.parametrize("settings", [Settings(), EVERYTHING])
def test_vllm_samples_with_exactly_our_settings(route, settings):
    parsed = CLASSES[route][0](**body_for(replace(PLAIN, settings=settings, stop=("x",)), route))
    assert not parsed.model_extra
    used = parsed.to_sampling_params(4, DEFAULTS)
    theirs = {"min_new_tokens": "min_tokens", "eos_token_ids": "stop_token_ids"}
    for name, value in settings.to_dict().items():
        if name != "stop_sequences":
            assert (getattr(used, theirs.get(name, name)) or None) == (value or None), name
    assert (used.seed, used.logprobs, used.stop) == (3, 5, ["x"])


@pytest.mark.parametrize("route", CLASSES)
@pytest.mark.parametrize("prompt_logprobs", [False, True])
def test_a_reply_means_the_same_after_vllm_has_written_it(route, prompt_logprobs):
    request, response = CLASSES[route]
    body = body_for(replace(PLAIN, prompt_logprobs=prompt_logprobs), route)
    assert not request(**body).model_extra
    _, reply = StandIn("vllm").post(route, body)
    written = response(**reply)
    assert not written.model_extra and not written.choices[0].model_extra
    (read,) = parse_reply(written.model_dump(mode="json"), body)
    assert read.settings["order"] == "vllm"  # it is known by a field that only vLLM writes
    assert [read] == parse_reply(reply | {"kv_transfer_params": None}, body)
    assert len(read.token_ids) == len(read.top_logprobs) == 4
    assert bool(read.prompt_ranks) == (prompt_logprobs and route == dialects.COMPLETIONS)
