"""The package as users get it, run from outside the checkout.

Each install goes into a new environment that borrows this one's other packages, so nothing is
downloaded.
"""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

ROOT = Path(__file__).parents[2]
PIP = ["-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-build-isolation", "--no-cache-dir"]
PROJECT = """
from losscheck import reference

def verify(draft_tokens, draft_probs, target_probs):
    return reference.verify(draft_tokens, target_probs, draft_probs)

def ignores_temperature(logits, temperature):
    return reference.sample(logits)

def test_verify(losscheck_check):
    losscheck_check(verify, only="distribution[zeros]")
"""


def run(*command, cwd, code=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """What a commit of the working tree would hold, as far as the package goes."""
    copy = tmp_path_factory.mktemp("repository")
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "losscheck", copy / "losscheck", ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained(folder)
    return folder


def new_environment(folder):
    """Its programs' folder and its site-packages."""
    venv.create(folder, symlinks=True)
    paths = sysconfig.get_paths("venv", {"base": str(folder), "platbase": str(folder)})
    borrowed = folder / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "losscheck" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    Path(paths["purelib"], "borrowed.pth").write_text(str(borrowed))
    return Path(paths["scripts"]), Path(paths["purelib"])


def files_in(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in files}


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_diagnose_check_and_the_plugin(route, repository, model, tmp_path):
    programs, packages = new_environment(tmp_path / "environment")
    python, losscheck = programs / "python", programs / "losscheck"
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(python, *PIP, "wheel", "--no-deps", *OFFLINE, repository, cwd=tmp_path)
        (source,) = tmp_path.glob("losscheck-*-py3-none-any.whl")
    run(python, *PIP, "install", "--no-compile", *OFFLINE, source, cwd=tmp_path)
    assert files_in(packages / "losscheck") == files_in(repository / "losscheck")
    assert (packages / "losscheck" / "py.typed").exists()

    project = tmp_path / "project"
    project.mkdir()
    (project / "test_mine.py").write_text(PROJECT)
    origin = run(python, "-c", "import losscheck; print(losscheck.__file__)", cwd=project)
    assert Path(origin.strip()).is_relative_to(packages)

    flags = ["--model", model, "--prompt", "Hello", "--max-new-tokens", "6", "--json", "-"]
    diagnosis = json.loads(run(losscheck, "diagnose", *flags, cwd=project))
    assert (diagnosis["verdict"], diagnosis["divergences"]) == ("pass", [])

    flags = ["test_mine.py:ignores_temperature", "--only", "distribution[temperature]"]
    assert run(losscheck, "check", *flags, cwd=project, code=1).startswith("FAIL")

    assert "1 passed" in run(python, "-m", "pytest", "--losscheck-report=out", cwd=project)
    assert "<title>PASS" in (project / "out" / "report.html").read_text(encoding="utf-8")
