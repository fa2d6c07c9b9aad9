"""What lets a public function spell out its keywords and still hand them on in one step."""

import functools
import inspect
import shlex
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, ParamSpec, TypeVar

from losscheck.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

Progress = Callable[[str, int, int | None], None]  # what is running, how much is done, of how much


class UnknownKeyword(UsageError, TypeError):
    """Python itself would raise a TypeError, so it can be caught as either."""


def names_its_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Make an unknown keyword a UsageError that lists the known ones."""
    parameters = inspect.signature(function).parameters
    known = [name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        for name in kwargs:
            if name not in parameters:
                hint = "".join(f" (did you mean {n!r}?)" for n in get_close_matches(name, known, 1))
                raise UnknownKeyword(
                    f"unknown option {name!r}{hint}; {function.__qualname__} has no option "
                    f"{name!r}, and takes {', '.join(known)}"
                )
        return function(*args, **kwargs)

    return checked


def given(arguments: Mapping[str, Any], *but: str) -> dict[str, Any]:
    """The `arguments` that are not None. A function passes `locals()`, before it sets any."""
    return {
        name: value
        for name, value in arguments.items()
        if value is not None and name not in but and not name.startswith("_")
    }


def command_line(words: Sequence[str], keywords: Mapping[str, Any]) -> str:
    """`losscheck`, these words, and a flag for each keyword that is neither None nor False."""
    words = ["losscheck", *words]
    for name, value in keywords.items():
        flag = f"--{name.replace('_', '-')}"
        for item in value if isinstance(value, list) else [value]:
            if item is not None and item is not False:
                words += [flag] if item is True else [flag, str(item)]
    return shlex.join(words)
