import json
from types import SimpleNamespace

import pytest

from losscheck.subjects.sources import Saved
from losscheck.transcript.stated import unapplied

MODEL = SimpleNamespace(
    eos_token_ids=(1,),
    tokenizer=None,
    generation_defaults={"pad_token_id": 9, "bos_token_id": 8, "top_k": 20},
)
CHOICES = {"choices": [{"text": "a"}]}
REPLIES = {
    None: CHOICES,
    "vllm": CHOICES | {"system_fingerprint": "vllm-0.32.0-949ad132"},
    "llama.cpp": CHOICES | {"timings": {}},
    "mlx-lm": CHOICES | {"system_fingerprint": "0.32.2-0.32.5-Linux-x86_64"},
    "transformers": CHOICES | {"model": "org/name@main"},
    "ollama /v1": CHOICES | {"system_fingerprint": "fp_ollama"},
    "ollama": {"response": "a", "done": True},
}


@pytest.fixture
def read(tmp_path):
    def read(*rows, given=None):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return list(Saved(str(tmp_path / "a.jsonl"), MODEL).as_written(given))

    return read


def exchange(engine, **request):
    return {"request": {"prompt": "x", **request}, "response": REPLIES[engine]}


def line(prompt, tokens, **more):
    return {"prompt_token_ids": prompt, "token_ids": tokens, **more}


@pytest.mark.parametrize(
    "said",
    [
        {"temperature": 0.5, "extra_body": {"top_k": 5}},
        {"sampling_params": {"temperature": 0.5, "top_k": 5, "n": 1, "bad_words": []}},
        {"generation_config": {"temperature": 0.5, "top_k": 5, "do_sample": True, "num_beams": 1}},
        {"options": {"temp": 0.5, "topK": 5, "mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0}},
    ],
)
def test_settings_are_found_wherever_they_are_kept(read, said):
    for found in read(
        exchange(None, **said), line([2], [3], settings=said), line([2], [3], **said)
    ):
        assert (found.settings["temperature"], found.settings["top_k"]) == (0.5, 5)
        assert not unapplied(found)


@pytest.mark.parametrize(
    "field",
    [
        {"typical_p": 0.9},
        {"mirostat": 2},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function"}]},
        {"guided_regex": "a+"},
        {"grammar": 'root ::= "a"'},
        {"dry_multiplier": 0.8},
        {"num_beams": 4},
        {"never_heard_of": False},
    ],
)
def test_what_cannot_be_applied_is_named(read, field):
    for found in read(exchange(None, extra_body=field), line([2], [3], settings=field)):
        assert [name.split()[0] for name in unapplied(found)] == list(field)


def test_a_field_counts_only_where_it_can_matter(read):
    settings = [{"top_n_sigma": 1, "temperature": t} for t in (0, 1)]
    rows = [line([2], [3], settings=each) for each in (*settings, {"think": True})]
    found = read(*rows, exchange(None, think=True))
    assert [unapplied(each) for each in found] == [[], ["top_n_sigma"], [], ["think"]]


@pytest.mark.parametrize(
    ("engine", "request_", "expected"),
    [
        ("llama.cpp", {"top_k": 0}, {"temperature": 0.8, "top_k": 0, "min_p": 0.05}),
        ("llama.cpp", {"repeat_penalty": 2, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        (
            "llama.cpp",
            {"samplers": ["temperature", "top_p"]},
            {"top_k": 0, "order": "transformers"},
        ),
        ("vllm", {}, {"temperature": 1, "top_k": 20, "order": "vllm"}),
        ("vllm", {"min_tokens": 4, "stop_token_ids": [5]}, {"eos_token_ids": [5, 1]}),
        ("mlx-lm", {"repetition_penalty": 2}, {"temperature": 0, "penalty_window": 20}),
        ("mlx-lm", {"presence_penalty": 1, "presence_context_size": 7}, {"penalty_window": 7}),
        ("transformers", {}, {"temperature": 0}),
        ("ollama", {"options": {"top_k": 3}}, {"top_k": 3, "repetition_penalty": 1.1}),
        ("ollama /v1", {"top_k": 0}, {"temperature": 1, "top_p": 1, "top_k": 40}),
        (None, {"temperature": 1, "do_sample": False}, {"temperature": 0}),
    ],
)
def test_a_request_means_what_its_engine_makes_of_it(read, engine, request_, expected):
    (found,) = read(exchange(engine, **request_))
    assert {name: found.settings.get(name) for name in expected} == expected
    assert not unapplied(found)


def test_the_users_settings_come_before_the_defaults(read):
    (found,) = read(exchange("llama.cpp", top_p=0.5), given={"top_k": 0, "top_p": 1})
    assert (found.settings["top_k"], found.settings["top_p"]) == (0, 0.5)


@pytest.mark.parametrize("engine", ["ollama", "ollama /v1", "llama.cpp"])
def test_a_setting_that_the_engine_does_not_read_is_not_applied(read, engine):
    (found,) = read(exchange(engine, repetition_penalty=1.5))
    assert "does not read" in unapplied(found)[0]


CLEAN = [([2, 3, 4, 5], [6, 7, 2, 3]), ([4, 6], [5, 1]), ([7, 5, 3], [1])]


def filled(ids, pad, side):
    return [pad] * (4 - len(ids)) + ids if side == "left" else ids + [pad] * (4 - len(ids))


@pytest.mark.parametrize("pad", [0, 1, 9, -100])
@pytest.mark.parametrize("with_prompt", [False, True])
def test_a_batch_of_tensors_reads_as_the_clean_lines(read, pad, with_prompt):
    batch = [(filled(p, pad, "left"), filled(t, pad, "right")) for p, t in CLEAN]
    found = read(*(line(p, p * with_prompt + t) for p, t in batch))
    assert [(each.prompt_token_ids, each.token_ids) for each in found] == CLEAN


def test_an_attention_mask_marks_any_pad(read):
    (found,) = read(line([5, 2], [3, 5], attention_mask=[0, 1, 1, 0], logprobs=[-1.0, 0.0]))
    assert (found.prompt_token_ids, found.token_ids, found.logprobs) == ([2], [3], [-1.0])


@pytest.mark.parametrize(
    "lines",
    [
        [([2], [3, 1, 1]), ([2], [1, 4, 5])],  # the EOS stops nothing
        [([2], [3, 1, 1]), ([2], [3, 4, 5, 6])],  # one EOS too many
        [([2], [1, 4, 4]), ([2], [3, 1, 4])],
        [([8, 2], [3]), ([8, 3], [3]), ([8, 4], [3]), ([2], [3])],  # a BOS
        [([1, 2], [3]), ([3, 1], [3])],
        [([2, 2], [2, 2, 2])],
    ],
)
def test_what_a_decoder_may_have_written_is_not_padding(read, lines):
    found = read(*(line(p, t) for p, t in lines))
    assert [(each.prompt_token_ids, each.token_ids) for each in found] == lines


def test_stop_ids_may_be_saved_as_whole_floats(read):
    (found,) = read(line([2], [3], settings={"eos_token_id": 1.0, "stop_sequences": [[4.0]]}))
    assert found.settings == {"eos_token_ids": [1], "stop_sequences": [[4]]}
