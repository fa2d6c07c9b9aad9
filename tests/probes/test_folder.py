import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from losscheck import UsageError
from losscheck.cli.main import app
from losscheck.probes import open_probe, write_probe


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_written_probe_opens_after_a_move(tmp_path):
    write_probe(tmp_path / "a", family="moe")
    probe = open_probe((tmp_path / "a").rename(tmp_path / "b"))
    assert (probe.family, probe.context_length) == ("moe", 8192)
    assert probe.paths["target_gguf"] == tmp_path / "b" / "target.gguf"
    assert all(path.exists() for path in probe.paths.values())
    defaults = json.loads((probe.paths["target"] / "generation_config.json").read_text())
    assert list(defaults) == ["eos_token_id"]


def test_another_family_replaces_a_probe_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_probe(tmp_path)
    assert write_probe(tmp_path, "window") == open_probe(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("over_a_probe", [False, True])
@pytest.mark.parametrize("name", ["target/config.json", "target/mine", "Modelfile", "probe.json"])
def test_a_file_in_the_way_is_refused_and_nothing_changes(tmp_path, name, over_a_probe):
    if over_a_probe:
        write_probe(tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=f"{name} is in the way"):
        write_probe(tmp_path)
    assert contents(tmp_path) == before


def test_a_half_written_probe_is_finished(tmp_path):
    write_probe(tmp_path)
    (tmp_path / "probe.json").unlink()
    assert write_probe(tmp_path) == open_probe(tmp_path)


def redesign(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"design": "0"}))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("probe.json", Path.unlink, "is not a probe"),
        ("probe.json", lambda path: path.write_bytes(b"\xff["), "is not a probe"),
        ("probe.json", redesign, "another version"),
        ("draft.gguf", Path.unlink, "draft.gguf is missing"),
        ("target/config.json", lambda path: path.write_text("{}"), "config.json was changed"),
    ],
)
def test_a_damaged_probe_is_refused(tmp_path, name, damage, message):
    write_probe(tmp_path)
    damage(tmp_path / name)
    with pytest.raises(UsageError, match=message):
        open_probe(tmp_path)


def test_the_target_s_folder_is_told_from_the_probe_s(tmp_path):
    with pytest.raises(UsageError, match="did you mean"):
        open_probe(write_probe(tmp_path).paths["target"])


def test_the_command_prints_lines_that_a_shell_reads_whole(tmp_path):
    folder = tmp_path / "it's $here"
    result = CliRunner().invoke(app, ["probe", str(folder)])
    assert result.exit_code == 0, result.output
    line = next(line for line in result.stdout.splitlines() if "draft_model" in line)
    assert json.loads(shlex.split(line)[-1])["model"] == str(folder / "draft")


def test_an_unknown_family_writes_nothing(tmp_path):
    with pytest.raises(UsageError, match="choose from attention"):
        write_probe(tmp_path / "new", "mamba")
    assert not list(tmp_path.iterdir())
