"""Options, fixtures and hooks. pytest loads this in every project, so it imports nothing slow."""

from collections.abc import Generator
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import pytest

from losscheck.plugin import records, workers
from losscheck.plugin.checker import Checker
from losscheck.plugin.controller import Controller
from losscheck.plugin.scenario import BoundScenario

_TOY_VOCABULARY = 8
_DRAFT_NOISE = 0.5  # a draft that is often accepted and often rejected


class ChosenModels(NamedTuple):
    target: Any
    draft: Any


@pytest.fixture
def losscheck_check(request: pytest.FixtureRequest) -> Checker:
    """Check a subject, record the report, and fail the test on any verdict but "pass"."""
    return Checker(request.node)


@pytest.fixture
def losscheck_models(request: pytest.FixtureRequest) -> ChosenModels:
    """A toy `target` and `draft`: transformers causal LMs, on the CPU unless a device is given."""
    from losscheck.models.devices import resolve_device
    from losscheck.models.toy import toy_model

    asked = request.config.getoption("losscheck_device")
    device = resolve_device("cpu" if asked == "auto" else asked)
    return ChosenModels(
        toy_model(_TOY_VOCABULARY, device=device),
        toy_model(_TOY_VOCABULARY, noise=_DRAFT_NOISE, device=device),
    )


@pytest.fixture(scope="session")
def losscheck_reference() -> ModuleType:
    """`losscheck.reference`: correct samplers, verifiers and decoders."""
    from losscheck import reference

    return reference


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("losscheck")
    group.addoption(
        "--losscheck-device",
        default="auto",
        metavar="DEVICE",
        help="Where checks run: auto (the default), cpu, cuda, cuda:1, ...",
    )
    group.addoption(
        "--losscheck-seed", type=int, default=0, metavar="N", help="The seed of every check."
    )
    group.addoption(
        "--losscheck-report",
        metavar="DIR",
        help="Write the findings of the whole run to DIR/report.json and DIR/report.html.",
    )


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Controller(config), "losscheck-controller")
        config.pluginmanager.register(workers.Seating(), "losscheck-seating")


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(_uses_losscheck, session.items)):
        workers.take_seat(session.config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    arguments = getattr(item, "funcargs", {})
    if isinstance(arguments.get("check"), BoundScenario):
        arguments["check"] = replace(arguments["check"], checker=Checker(item))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, to see the outcome after xfail
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    result = yield
    if _uses_losscheck(item):
        records.attach(item, result)
    return result


def _uses_losscheck(item: pytest.Item) -> bool:
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return (
        records.PENDING in item.stash
        or isinstance(parameters.get("check"), BoundScenario)
        or any(name.startswith("losscheck_") for name in getattr(item, "fixturenames", ()))
    )
