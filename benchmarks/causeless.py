"""Checks that stop at their verdict, for benchmarks that count fails."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

_SEARCHES = (
    "checks.decoder.builder.with_causes",
    "checks.sampler.causes.with_trials",
    "checks.verifier.causes.with_trials",
    "serving.running.explain_fails",
)


@contextmanager
def without_causes() -> Iterator[None]:
    """The search for a fail's cause changes no verdict, and takes longer than finding the fail."""
    with ExitStack() as stack:
        for search in _SEARCHES:
            stack.enter_context(mock.patch(f"losscheck.{search}", lambda found, *_: found))
        yield
