import json
import math

import pytest

from losscheck.errors import UsageError
from losscheck.transcript import Generation, read_transcript, records, write_transcript

LINES = [
    {"prompt_token_ids": [5, 3], "token_ids": [7, 3], "settings": {"temperature": 0}},
    {"prompt": "é{[", "text": '"}\u2028', "logprobs": [-0.5], "top_logprobs": [{"7": -0.5}]},
]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "saved.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_transcript(path))

    return read


def test_reads_the_fields(read):
    first, second = read(CLEAN)
    assert (first.token_ids, first.settings) == ([7, 3], {"temperature": 0})
    assert (second.prompt, second.top_logprobs) == ("é{[", [{7: -0.5}])


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n  \n"),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace("\n", ""),
        f"```jsonl\n{CLEAN}```\n",
        json.dumps(LINES),
        json.dumps(LINES, indent=2),
        json.dumps(LINES, indent=0),
        "\n".join(json.dumps(line, indent=1) for line in LINES),
        "".join(
            json.dumps(line | {"remark": 1, "ranks": None, "drafted": [1], "failure": "none"})
            + "\n"
            for line in LINES
        ),
    ],
    ids=lambda content: "",
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, content):
    assert read(content) == read(CLEAN)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"token_ids": [1, "2"]}', r"token_ids\[1\]"),
        ('{"token_ids": [1, 2.5]}', r"token_ids\[1\]"),
        ('{"token_ids": [true]}', r"token_ids\[0\]"),
        ('{"token_ids": [-1]}', r"token_ids\[0\]"),
        ('{"prompt_token_ids": [1]}', "token_ids is missing"),
        ('{"token_ids": [1], "logprobs": ["n/a"]}', r"logprobs\[0\]"),
        ('{"token_ids": [1], "top_logprobs": [{"Paris": -1}]}', r"top_logprobs\[0\]"),
        ('{"token_ids": [1], "settings": []}', "settings"),
        ('{"token_ids": [1], "settings": {"temperature": "0"}}', "settings.temperature"),
        ('{"token_ids": [1], "settings": {"temperature": NaN}}', "settings.temperature"),
        ('{"token_ids": [1], "settings": {"top_p": 2}}', "top_p must be"),
        ('{"token_ids": [1], "format_version": 2}', "later release"),
        ('{"token_ids": [1], "format_version": 1, "drafted": [1]}', "drafted"),
        ('{"token_ids": [1, 2', "not JSON"),
        ('{"token_ids": [1], "text": "cut', "not JSON"),
        ('{"token_ids": [' + "1" * 5000 + "]}", "too long"),
        ('{"x": ' + "[" * 100_000, "nested deeper"),
        ("17", "expected a JSON object"),
        ("null", "expected a JSON object"),
        ("Warning: the run was killed", "not JSON"),
    ],
    ids=lambda value: value[:40],
)
def test_a_broken_line_is_refused_with_its_number_and_field(read, line, named):
    with pytest.raises(UsageError, match=f"line 3.*{named}"):
        read(CLEAN + line + "\n" + CLEAN)


def test_other_encodings_are_refused(read):
    with pytest.raises(UsageError, match="line 2: not UTF-8"):
        read(CLEAN.encode("latin-1", errors="replace"))


def test_an_array_that_never_closes_is_refused(read):
    with pytest.raises(UsageError, match="ends inside its array"):
        read(json.dumps(LINES)[:-1])


def test_a_record_is_limited_but_an_array_of_them_is_not(read, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 300)
    assert len(read(json.dumps(LINES * 50, indent=1))) == 100
    for indent in (None, 1):
        with pytest.raises(UsageError, match=r"line 1.*limit of 300"):
            read(json.dumps({"token_ids": [1] * 300}, indent=indent))


def test_alternatives_may_be_pairs_or_objects(read):
    tops = [[[7, -0.5]], [{"id": 7, "logprob": -0.5}]]
    (line,) = read(json.dumps({"token_ids": [7, 7], "top_logprobs": tops}))
    assert line.top_logprobs == [{7: -0.5}, {7: -0.5}]


def test_what_is_written_reads_back_and_is_never_overwritten(tmp_path):
    path = tmp_path / "new" / "out.jsonl"
    lines = [
        Generation(token_ids=[], text="\ud800\n", settings={"logit_bias": {3: -math.inf}}),
        Generation(token_ids=[2], logprobs=[-math.inf], top_logprobs=[{9: -1.0, 2: -3.0}]),
    ]
    write_transcript(path, lines)
    with pytest.raises(UsageError, match="exists"):
        write_transcript(path, [])
    assert list(read_transcript(path)) == lines


def test_ids_saved_as_whole_floats_are_ids(tmp_path):
    path = tmp_path / "run.jsonl"
    path.write_text('{"prompt_token_ids": [1.0], "token_ids": [504.0, 2]}\n{"token_ids": [2.5]}')
    lines = read_transcript(path)
    assert next(lines) == Generation(prompt_token_ids=[1], token_ids=[504, 2])
    with pytest.raises(UsageError, match=r"line 2: field token_ids\[0\]"):
        next(lines)
