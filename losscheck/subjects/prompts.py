"""The built-in prompts, and prompt files: plain text with one prompt a line, or JSON."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from losscheck.errors import UsageError
from losscheck.transcript import read_transcript
from losscheck.transcript.records import FileRecord, read_lines, read_records

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def built_in_prompts(chat: bool, resumed: Iterable[str | Path | None] = ()) -> list[str]:
    """A few model-written prompts, for a run that names none.

    Outside a chat they break off in mid-sentence: an instruct model ends at once after a whole
    instruction. A recording that is `resumed` keeps the prompts that it began with.
    """
    instructions, openings = (
        files(__package__).joinpath(name).read_text("utf-8").splitlines()
        for name in ("default_prompts.txt", "open_prompts.txt")
    )
    for path in filter(None, resumed):
        with suppress(UsageError, StopIteration):  # resuming it will say what is wrong
            if next(read_transcript(path)).prompt in set(instructions) - set(openings):
                return instructions
    return instructions if chat else openings


def read_prompts(path: str | Path) -> list[str]:
    """The prompts in a file.

    Plain text loses its blank lines and the spaces that end a line. A prompt that needs those
    goes in a JSON file, as a string or as an object with a `prompt`.
    """
    lines = read_lines(path)
    if Path(path).suffix.lower() in JSON_SUFFIXES:
        prompts = [_prompt_in(record) for record in read_records(path, lines)]
    else:
        prompts = [line.rstrip(" \t\n") for _, line in lines if line.strip()]
    if not prompts:
        raise UsageError(f"{path} holds no prompts")
    return prompts


def gather_prompts(prompt: str | Sequence[str], prompts: str | Path | Sequence[str]) -> list[str]:
    """The texts of the keywords `prompt` and `prompts`. The second may name a file."""
    first = [prompt] if isinstance(prompt, str) else prompt
    return [*first, *(read_prompts(prompts) if isinstance(prompts, str | Path) else prompts)]


def _prompt_in(record: FileRecord) -> str:
    prompt = record.value.get("prompt") if isinstance(record.value, dict) else record.value
    if not isinstance(prompt, str) or not prompt:
        raise record.refuse(f"field prompt must be some text, not {repr(prompt)[:60]}")
    return prompt
