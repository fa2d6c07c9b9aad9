"""Each scenario as a test of its own."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from losscheck.errors import UsageError
from losscheck.keywords import Progress, given, names_its_keywords
from losscheck.plugin import servers
from losscheck.plugin.scenario import AUDIT, BoundScenario, Subject

if TYPE_CHECKING:
    import torch

    from losscheck.subjects.server import ServerOptions

Subjects = Subject | Sequence[Subject] | Mapping[str, Subject]
Reasons = Mapping[str, str]
Test = TypeVar("Test", bound=Callable[..., Any])


@names_its_keywords
def parametrize_with_checks(
    subjects: Subjects,
    *,
    expected_failures: Reasons | Callable[[Subject], Reasons] | None = None,
    shards: int | None = None,
    # Those of the checks:
    seed: int | None = None,
    alpha: float | None = None,
    tolerance: float | None = None,
    resolution: float | None = None,
    dtype: "str | torch.dtype | None" = None,
    device: "str | torch.device | None" = None,
    method: str | None = None,
    only: str | Sequence[str] | None = None,
    skip: str | Sequence[str] | None = None,
    strict: bool | None = None,
    max_samples: int | None = None,
    shard: tuple[int, int] | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    order: str | None = None,
    greedy: bool | None = None,
    baseline: Subject | None = None,
    families: str | Sequence[str] | None = None,
    reserved_ids: Sequence[int] | None = None,
    smaller_draft: bool | None = None,
    batched: bool | None = None,
    children: str | None = None,
    against: Callable[..., Any] | None = None,
    # Those of `audit`, for a transcript:
    model: Any = None,
    draft: Any = None,
    revision: str | None = None,
    adapter: str | PathLike[str] | None = None,
    trust_remote_code: bool | None = None,
    max_memory: int | str | None = None,
    field: Mapping[str, str] | Sequence[str] | None = None,
    logit_tolerance: float | None = None,
    convention: str | None = None,
    prompt: str | Sequence[str] | None = None,
    prompts: Sequence[str] | str | PathLike[str] | None = None,
    chat: bool | None = None,
    settings: Mapping[str, Any] | Sequence[str] | None = None,  # or a decoder's, by name
    max_new_tokens: int | None = None,
    max_tokens: int | None = None,
    fill_budget: bool | None = None,
    stress: bool | None = None,
    record: str | PathLike[str] | None = None,
    resume: bool | None = None,
    server: "ServerOptions | None" = None,
    tokenizer: Any = None,
    # Those of `check_server`:
    probe: str | PathLike[str] | None = None,
    family: str | None = None,
    max_context: int | None = None,
    concurrency: int | None = None,
    served_model: str | None = None,
    api_key_env: str | None = None,
    start_timeout: float | None = None,
) -> Callable[[Test], Test]:
    """Make a test run once for each scenario of each subject.

        @losscheck.parametrize_with_checks([decode, verify])
        def test_lossless(subject, check):
            check(subject)

    A subject is a function, the path of a transcript to audit, a server's URL with `probe`, or a
    command with `{port}` that starts a server. A mapping names them in test ids.
    `expected_failures` maps `check` or `check[scenario]` to a reason, or is a function that gives
    such a mapping for a subject. `shards` splits each scenario's `max_samples`, or a transcript,
    over that many tests. Other keywords go to the check or the audit, whose defaults stand for
    None. A subject's scenarios share one `alpha`, as in a single call.
    """
    checks = checks_by_id(**given(locals()))

    def decorate(test: Test) -> Test:
        names = _argument_names(inspect.signature(test).parameters)
        values = [(check.subject, check)[-len(names) :] for check in checks.values()]
        return pytest.mark.parametrize(names, values, ids=list(checks))(test)

    return decorate


def checks_by_id(
    subjects: Subjects,
    *,
    expected_failures: Reasons | Callable[[Subject], Reasons] | None = None,
    shards: int | None = None,
    **options: Any,
) -> dict[str, BoundScenario]:
    if shards is not None and not (isinstance(shards, int) and shards > 0):
        raise UsageError(f"shards must be a whole number above 0, not {shards!r}")
    checks = {}
    for name, subject in by_name(subjects).items():
        reasons = expected_failures(subject) if callable(expected_failures) else expected_failures
        for check in _scenarios(subject, dict(reasons or {}), shards, options):
            checks[f"{name}-{check.id}"] = check
    return checks


def by_name(subjects: Subjects) -> dict[str, Subject]:
    """The subjects under names that differ."""
    if callable(subjects) or isinstance(subjects, str | PathLike):
        subjects = [subjects]
    elif isinstance(subjects, Mapping):
        return dict(subjects)
    listed = list(subjects)
    names = [_name_of(subject) for subject in listed]
    return {
        f"{name}{index}" if names.count(name) > 1 else name: subject
        for index, (name, subject) in enumerate(zip(names, listed, strict=True))
    }


def _name_of(subject: Subject) -> str:
    if isinstance(subject, str) and "{port}" in subject:
        return "server"
    if isinstance(subject, str | PathLike):
        return Path(subject).name
    inner = getattr(subject, "func", subject)  # of a functools.partial
    return getattr(inner, "__name__", type(inner).__name__)


def _argument_names(parameters: Collection[str]) -> list[str]:
    if "check" not in parameters:
        raise UsageError("a test under parametrize_with_checks takes (subject, check) or (check)")
    return ["subject", "check"] if "subject" in parameters else ["check"]


def _scenarios(
    subject: Subject, reasons: Reasons, shards: int | None, options: dict[str, Any]
) -> Iterator[BoundScenario]:
    from losscheck.checks import kinds
    from losscheck.judges.options import Options

    if not all(isinstance(reason, str) and reason for reason in reasons.values()):
        raise UsageError("each expected failure needs a reason")
    labels, total = [AUDIT], 1
    if callable(subject) or servers.is_server(subject, options):
        if shards and not callable(subject):
            raise UsageError("a server's scenarios are not split into shards")
        if shards and options.get("max_samples", 0) < shards:
            raise UsageError("shards needs max_samples: the budget that they split")

        def labels_with(changes: dict[str, Any]) -> list[str]:
            if callable(subject):
                return kinds.scenario_labels(subject, **options | changes)
            return servers.labels(str(subject), options | changes)

        labels, total = labels_with({}), len(labels_with({"only": None, "skip": None}))
        if reasons:  # refuses a name that the subject does not have
            labels_with({"only": list(reasons), "skip": None})
        if not labels:
            raise UsageError(f"only and skip leave no scenario for {_name_of(subject)}")
    else:
        Options(only=list(reasons))
    for label in labels:
        whole = BoundScenario(subject, label, total, options, reasons)
        yield from [replace(whole, shard=(i, shards)) for i in range(shards)] if shards else [whole]
