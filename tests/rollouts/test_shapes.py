"""Each framework's rollouts are read as the same generations."""

import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest
import torch

import losscheck
from losscheck import UsageError
from losscheck.faults.rollouts import honest, shifted
from losscheck.subjects.saved import read_generations
from tests.judges import toys
from tests.rollouts.batch import columns, labelled, saved

PROMPT, IDS, MASK = [5, 6, 7], [8, 2, 9, 10], [1, 1, 0, 1]
SAMPLER, TRAINER = [-0.5, -1.0, 0.0, -2.0], [-0.25, -1.5, -9.0, -2.5]
SHAPES = {
    "verl": {
        "prompts": [0, *PROMPT],
        "responses": [*IDS, 0],
        "input_ids": [0, *PROMPT, *IDS, 0],
        "attention_mask": [0, 1, 1, 1, 1, 1, 1, 1, 0],
        "response_mask": [*MASK, 0],
        "rollout_log_probs": [*SAMPLER, 0.0],
        "old_log_probs": [*TRAINER, -20.0],
    },
    "verl's agent loop": {
        "prompt_ids": PROMPT,
        "response_ids": IDS,
        "response_mask": MASK,
        "response_logprobs": SAMPLER,
        "old_log_probs": TRAINER,
    },
    "TRL": {
        "prompt_ids": [0, *PROMPT],
        "prompt_mask": [0, 1, 1, 1],
        "completion_ids": [*IDS, 0],
        "completion_mask": [1, 1, 1, 1, 0],
        "tool_mask": [*MASK, 1],
        "sampling_per_token_logps": [*SAMPLER, 0.0],
        "old_per_token_logps": [*TRAINER, -20.0],
    },
    "TRL's rollout_func": {
        "prompt_ids": PROMPT,
        "completion_ids": IDS,
        "logprobs": SAMPLER,
        "env_mask": MASK,
        "trainer_logprobs": TRAINER,
    },
    "slime": {
        "prompt": [{"role": "user", "content": "Hi"}],
        "response": "Hello",
        "tokens": PROMPT + IDS,
        "response_length": 4,
        "loss_mask": MASK,
        "rollout_log_probs": SAMPLER,
        "log_probs": TRAINER,
    },
    "prime-rl": {
        "token_ids": PROMPT + IDS,
        "mask": [False] * 3 + [*map(bool, MASK)],
        "logprobs": [0.0] * 3 + SAMPLER,
        "trainer_logprobs": [0.0] * 3 + TRAINER,
        "temperatures": [1.0] * 7,
    },
    "an older prime-rl": {
        "prompt_ids": PROMPT,
        "prompt_mask": [False] * 3,
        "completion_ids": IDS,
        "completion_mask": [*map(bool, MASK)],
        "completion_logprobs": SAMPLER,
        "completion_temperatures": [1.0] * 4,
        "trainer_logprobs": TRAINER,
    },
}
EXPECTED = (PROMPT, IDS, MASK, [-0.5, -1.0, None, -2.0], [-0.25, -1.5, None, -2.5])


def as_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


LAYOUTS = {
    "lines": saved,
    "array": lambda path, rows: saved(path, [rows]),
    "columns": lambda path, rows: saved(path, [{k: [row[k] for row in rows] for k in rows[0]}]),
    "pandas": lambda path, rows: saved(
        path, [{k: {at: row[k] for at, row in enumerate(rows)} for k in rows[0]}]
    ),
    "samples": lambda path, rows: saved(path, [{"rollout_id": 3, "samples": rows}]),
    "parquet": as_parquet,
}


def read(path, **options):
    lines = (line.as_evidence() for line in read_generations(path, **options))
    return [
        (g.prompt_token_ids, g.token_ids, g.mask, g.logprobs, g.trainer_logprobs) for g in lines
    ]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_shape_in_every_layout(tmp_path, shape, layout):
    assert read(LAYOUTS[layout](tmp_path / "step", [SHAPES[shape]] * 2)) == [EXPECTED] * 2


def test_a_packed_batch_is_taken_apart(tmp_path):
    row = SHAPES["prime-rl"]
    names = {"token_ids": "input_ids", "mask": "loss_mask", "logprobs": "inference_logprobs"}
    packed = {names.get(name, name): value * 2 for name, value in row.items()}
    packed["position_ids"] = [*range(7)] * 2
    assert read(saved(tmp_path / "step.json", [packed])) == [EXPECTED] * 2


@pytest.mark.parametrize(
    "row",
    [
        {"input": "Hi", "output": "Hello", "gts": None, "score": 1.0},
        {"step": 1, "prompt": "Hi", "completion": "Hello"},
        {"prompt": [{"content": "Hi"}], "completion": [{"role": "assistant", "content": "Hello"}]},
    ],
)
def test_dumps_of_text(tmp_path, row):
    (line,) = read_generations(saved(tmp_path / "1.jsonl", [row]))
    assert (line.prompt or line.only_message, line.text) == ("Hi", "Hello")


def test_each_token_is_judged_at_its_own_temperature(tmp_path):
    row = SHAPES["prime-rl"] | {"temperatures": [1.0] * 3 + [0.5, 0.5, 1.0, 0.75]}
    lines = read_generations(saved(tmp_path / "step.jsonl", [row]))
    found = [(line.settings["temperature"], line.mask) for line in lines]
    assert found == [(0.5, [1, 1, 0, 0]), (0.75, [0, 0, 0, 1])]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_other_name_is_given_by_field(tmp_path, layout):
    row = {
        "q": PROMPT,
        "a": IDS,
        "m": MASK,
        "loss_mask": [0] * 4,
        "v": SAMPLER,
        "logprobs": TRAINER,
    }
    names = {"prompt_token_ids": "q", "token_ids": "a", "mask": "m", "logprobs": "v"}
    path = LAYOUTS[layout](tmp_path / "step", [row] * 2)
    assert read(path, names=names | {"trainer_logprobs": "logprobs"}) == [EXPECTED] * 2


@pytest.mark.parametrize(("column", "verdict"), [(honest, "pass"), (shifted(1), "fail")])
@pytest.mark.parametrize("known", ["columns", "ids", "model"])
def test_an_audit_compares_the_columns(tmp_path, column, verdict, known):
    given = columns(column)
    batch = {
        "rollout_log_probs": given["rollout_logprobs"].tolist(),
        "actor": {"logp": given["trainer_logprobs"].tolist()},
    }
    if known != "columns":
        batch |= {"prompts": given["prompt_token_ids"], "responses": given["token_ids"].tolist()}
    report = losscheck.audit(
        saved(tmp_path / "step.json", [batch]),
        field=["trainer_logprobs=actor.logp"],
        settings={"temperature": 1.0},
        model=toys.model() if known == "model" else None,
    )
    assert report.verdict == labelled(report).verdict == verdict, report
    assert labelled(report).details["tokens"] == 48 * 32


@pytest.mark.parametrize(
    ("change", "field", "message"),
    [
        ({"old_log_probs": TRAINER[1:]}, [], "line 1: .* response_ids has 4.* old_log_probs has 3"),
        ({"response_mask": [0] * 4}, [], "the mask leaves no token"),
        ({"response_mask": [1, 1, 2, 1]}, [], r"response_mask\[2\]: a mask holds 0 or 1"),
        ({"old_log_probs": ["a"] * 4}, [], "trainer_logprobs|old_log_probs"),
        ({"response_ids": [IDS, IDS]}, [], "response_ids has 2 rows, and prompt_ids has 3"),
        ({}, ["mask=nowhere"], "'nowhere', which is not among its fields: prompt_ids"),
        ({}, ["response_ids=token_ids"], "no field 'response_ids'"),
        ({}, ["mask"], "OURS=THEIRS"),
    ],
)
def test_bad_input_is_named(tmp_path, change, field, message):
    path = saved(tmp_path / "step.jsonl", [SHAPES["verl's agent loop"] | change])
    with pytest.raises(UsageError, match=message):
        losscheck.audit(path, field=field)


def test_a_broken_parquet_file_is_named(tmp_path):
    path = as_parquet(tmp_path / "step.parquet", [SHAPES["verl"]])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match=r"cannot read .* as Parquet"):
        read(path)


@pytest.mark.parametrize("name", ["step.pt", "step.json"])
@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save({"rollout_id": 0, "samples": [SHAPES["slime"]]}, path),
        lambda path: torch.save({k: torch.tensor([v]) for k, v in SHAPES["verl"].items()}, path),
        lambda path: path.write_bytes(pickle.dumps([SHAPES["TRL"]])),
        lambda path: path.write_bytes(pickle.dumps([SHAPES["TRL"]], protocol=0)),
    ],
)
def test_a_pickle_is_refused_with_lines_that_convert_it(tmp_path, monkeypatch, name, save):
    save(path := tmp_path / name)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="is a pickle") as refusal:
        for module in (torch, pickle):
            patch.delattr(module, "load")
        losscheck.audit(path)
    exec(str(refusal.value).partition("\n\n")[2], {"json": json})
    assert read(f"{path}.jsonl") == [EXPECTED]
