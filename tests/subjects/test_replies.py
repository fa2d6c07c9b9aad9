import json
from pathlib import Path

import pytest

from losscheck.errors import UsageError
from losscheck.subjects.replies import parse_reply
from losscheck.subjects.saved import read_generations

REPLIES = Path(__file__).parents[2] / "fixtures" / "replies"


def only(name):
    (generation,) = read_generations(REPLIES / name)
    return generation


def reply(names, text, count=None, finish="length", request=None, **message):
    entries = [{"token": name, "logprob": -1.0} for name in names]
    choice = {
        "message": {"content": text, **message},
        "logprobs": {"content": entries},
        "finish_reason": finish,
    }
    usage = {"completion_tokens": count or len(names)}
    return parse_reply({"choices": [choice], "usage": usage}, request or {})[0]


def test_ollamas_own_route():
    line = only("ollama_generate_raw.json")
    assert "".join(line.token_texts) == line.text == " a canvas of colors"
    assert (line.prompt_token_count, line.finish_reason) == (3, "length")
    assert list(line.top_logprobs_by_text[2]) == [" of", ","]


@pytest.mark.parametrize("route", ["generate", "chat"])
def test_ollamas_stream_adds_up_to_its_reply(tmp_path, route):
    whole = json.loads((REPLIES / "ollama_generate_raw.json").read_text())

    def said(text):
        return {"response": text} if route == "generate" else {"message": {"content": text}}

    entries, _ = whole.pop("logprobs"), whole.pop("response")
    pieces = [said(e["token"]) | {"done": False, "logprobs": [e]} for e in entries]
    lines = [json.dumps(piece) + "\n" for piece in [*pieces, whole | said("")]]
    (tmp_path / "out").write_text("".join(lines * 2))
    assert list(read_generations(tmp_path / "out")) == [only("ollama_generate_raw.json")] * 2
    (tmp_path / "out.jsonl").write_text("".join(lines[:-1]))
    with pytest.raises(UsageError, match="cut off"):
        list(read_generations(tmp_path / "out.jsonl"))


def test_ollama_puts_a_prompt_in_its_template_unless_it_is_raw():
    body = json.loads((REPLIES / "ollama_v1_completions.json").read_text())
    assert parse_reply(body, {"prompt": "Hi"})[0].only_message == "Hi"
    body = json.loads((REPLIES / "ollama_generate_raw.json").read_text())
    assert parse_reply(body, {"prompt": "Hi", "raw": True})[0].messages is None


def test_replies_of_the_usual_shape():
    assert only("ollama_v1_chat.json").token_texts == ["I", "'m", " glad"]
    assert only("transformers_serve_completions.json").text == " a canvas of colors"
    line = only("mlx_lm_completions.json")
    assert (line.token_ids, line.cached_tokens) == ([253, 16495, 282, 4683], 0)


def test_entries_that_name_other_tokens_are_dropped():
    line = only("mlx_lm_wrong_entries.json")
    assert (line.mismatch, line.token_ids, line.logprobs) == ("entries", None, None)
    assert line.text == "five, six, seven, eight, nine,"


@pytest.mark.parametrize(
    ("names", "text", "more"),
    [
        (["▁a", "▁b", "<0x0A>", "<0x2E>"], "a b\n.", {}),
        (["Ġit", "Ġ'", "s", "Ġ."], "it's.", {}),
        (["caf", "\ufffd", "\ufffd", "\ufffd"], "café\ufffd", {}),
        (["caf", "bytes:\\xc3", "bytes:\\xa9", "!"], "café!", {}),
        (["a", "<|im_start|>", "<b>", "c", "[INST]", ""], "a<b>c", {}),
        (["a", "b"], "ab", {"count": 3, "finish": "stop"}),
        (["a", "</s>"], "a", {"count": 1, "finish": "stop"}),
        (["a", "bE", "ND"], "ab", {"finish": "stop", "request": {"stop": "END"}}),
        (["a"], "a", {"count": 3, "finish": "stop", "request": {"stop": "END"}}),
        (["<think>", "hm", "</think>", "yes"], "yes", {"reasoning": "hm"}),
        (["<|c|>", "analysis", "hm", "<|c|>", "final", "yes"], "yes", {"reasoning_content": "hm"}),
    ],
)
def test_an_honest_servers_entries_are_kept(names, text, more):
    line = reply(names, text, **more)
    assert (line.mismatch, line.token_texts) == (None, names)


@pytest.mark.parametrize(
    ("names", "text", "more", "kept"),
    [
        (["a", "b"], "ab", {"count": 3}, None),  # one token printed nothing
        (["a", "b"], "ab", {"count": 4, "finish": "stop"}, None),
        (["a", "b", ""], "ab", {"count": 4, "finish": "stop"}, None),
        (["a", "c"], "abc", {}, None),
        (["a", "b"], "a", {"finish": "stop"}, ["a"]),
    ],
)
def test_entries_that_may_not_be_all_the_tokens_are_not_the_output(names, text, more, kept):
    line = reply(names, text, **more)
    assert (line.mismatch, line.token_texts, line.text) == ("count", kept, text)


def test_reasoning_is_kept_apart_from_the_text():
    for name in ("reasoning", "reasoning_content", "thinking"):
        line = reply([], None, **{name: "hm"})
        assert (line.reasoning, line.text) == ("hm", "")
