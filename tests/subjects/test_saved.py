import json
import math
from pathlib import Path

import pytest

from losscheck.errors import UsageError
from losscheck.subjects.prompts import built_in_prompts, read_prompts
from losscheck.subjects.saved import read_generations

REPLIES = Path(__file__).parents[2] / "fixtures" / "replies"


def only(name, **options):
    (generation,) = read_generations(REPLIES / name, **options)
    return generation


def saved(name):
    return json.loads((REPLIES / name).read_text())


@pytest.fixture
def file(tmp_path):
    def write(content, name="saved.json"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write


def test_chat_reply():
    reply = only("llamacpp_chat_logprobs.json")
    assert (reply.text, reply.token_ids, reply.prompt_token_count) == ("Hello!", [19556, 17], 31)
    assert list(reply.top_logprobs[1]) == [17, 30]
    assert reply.settings == {"temperature": 0, "max_new_tokens": 2, "order": "llama.cpp"}


def test_speculative_reply_keeps_its_placeholders():
    reply = only("llamacpp_completions_logprobs_spec_on.json")
    assert (reply.logprobs[1:], reply.drafted) == ([0, 0, 0], 2)


def test_native_reply_gives_the_defaults_that_applied():
    reply = only("llamacpp_native_post_sampling.json")
    assert (reply.settings["top_k"], reply.token_ids) == (40, [3807, 335])
    assert reply.logprobs[0] == pytest.approx(math.log(0.0713743865))


def test_partial_characters_keep_their_ids_and_lose_their_logprobs():
    reply = only("llamacpp_native_partial_utf8.json")
    assert reply.token_ids == [10813, 242, 218, 10813, 242]
    assert [value is None for value in reply.logprobs] == [True, True, False, True, True]


def test_ids_with_a_gap_are_not_passed_off_as_whole(file):
    both = saved("llamacpp_native_partial_utf8.json")
    del both["response"]["tokens"]
    (reply,) = read_generations(file(both))
    assert (reply.token_ids, reply.output_is_exact) == (None, False)


def test_streams_add_up_to_the_whole_reply(file):
    chat = only("llamacpp_chat_stream.sse")
    assert (chat.text, chat.token_ids, chat.finish_reason) == (
        "Hello! How",
        [19556, 17, 1073],
        "length",
    )
    native = only("llamacpp_native_stream.sse")
    assert (native.token_ids, len(native.logprobs)) == ([7042, 30, 7042], 3)
    texts = [(REPLIES / f"llamacpp_{name}_stream.sse").read_text() for name in ("chat", "native")]
    many = file(texts[0] * 2 + ": ping\n\n" + texts[1] * 2, "curl.txt")
    assert list(read_generations(many)) == [chat, chat, native, native]


def test_a_cut_stream_is_refused(file):
    events = (REPLIES / "llamacpp_chat_stream.sse").read_text().split("\n\n")
    with pytest.raises(UsageError, match=r"line 1.*cut off"):
        list(read_generations(file("\n\n".join(events[:3]))))


def test_bare_replies_as_an_object_an_array_lines_or_with_headers(file):
    body = saved("llamacpp_completions_logprobs.json")["response"]
    line = json.dumps(body)
    forms = [body, [body], f"{line}\n", f"HTTP/1.1 200 OK\r\nServer: x\r\n\r\n{line}"]
    for form in forms:
        (reply,) = read_generations(file(form, "out"))
        assert reply.token_ids == [7042, 30]


def test_legacy_shape_with_echo_and_several_choices(file):
    logprobs = {
        "tokens": ["token_id:5", "token_id:6", "token_id:7"],
        "token_logprobs": [None, -2.0, -1.0],
        "top_logprobs": [None, {"token_id:6": -2.0}, {"token_id:7": -1.0, "token_id:8": -0.5}],
    }
    choices = [{"index": i, "text": "abc", "logprobs": logprobs} for i in range(2)]
    request = {"prompt": [5, 6], "echo": True, "n": 2, "seed": 10, "top_k": -1}
    first, second = read_generations(file({"request": request, "response": {"choices": choices}}))
    assert (first.token_ids, first.prompt_logprobs) == ([7], [None, -2.0])
    assert first.top_logprobs == [{7: -1.0, 8: -0.5}]
    assert second.settings == {"top_k": 0, "seed": 11}


def test_an_error_reply_is_refused_or_kept_as_a_failure():
    with pytest.raises(UsageError, match=r"line 1.*number of slots"):
        only("llamacpp_error_n_too_large.json")
    assert "slots" in only("llamacpp_error_n_too_large.json", keep_failures=True).failure


def test_a_broken_reply_is_refused_with_its_line_and_field(file):
    body = saved("llamacpp_completions_logprobs.json")["response"]
    good = json.dumps(body)
    body["choices"][0]["logprobs"]["content"][1]["logprob"] = "low"
    with pytest.raises(UsageError, match=r"line 2: field choices\[0\].*content\[1\].logprob"):
        list(read_generations(file(f"{good}\n{json.dumps(body)}")))


@pytest.mark.parametrize("text", [" Paris.\n\nNote: it is big", '{"city": "Paris"}', "[1] See"])
def test_plain_text_is_one_generation(file, text):
    (generation,) = read_generations(file("\ufeff" + text.replace("\n", "\r\n") + "\r\n", "a.txt"))
    assert (generation.text, generation.token_ids) == (text, None)


@pytest.mark.parametrize("content", ["", " \n", "[]"])
def test_an_empty_file_is_refused(file, content):
    with pytest.raises(UsageError, match=r"empty|no generations"):
        list(read_generations(file(content)))


def test_prompts_as_text_or_json(file):
    assert read_prompts(file("\ufeffone \r\n\r\n  two", "p.txt")) == ["one", "  two"]
    assert read_prompts(file(["a\n", {"prompt": "b "}], "p.JSON")) == ["a\n", "b "]
    with pytest.raises(UsageError, match="line 2: field prompt"):
        read_prompts(file('"a"\n{"text": "b"}', "p.jsonl"))
    with pytest.raises(UsageError, match="no prompts"):
        read_prompts(file("\n", "p.txt"))


def test_built_in_prompts_break_off_unless_a_chat_or_a_recording_needs_others(file):
    instructions, openings = built_in_prompts(chat=True), built_in_prompts(chat=False)
    assert not any(prompt.endswith((".", "?")) for prompt in openings)
    for prompts in (instructions, openings):
        begun = file({"prompt": prompts[0], "token_ids": [1]})
        assert built_in_prompts(False, [None, begun]) == prompts
