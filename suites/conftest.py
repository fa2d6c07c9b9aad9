"""Aiming the suites at any function: `pytest suites/ --losscheck-subject FILE.py:FUNCTION`.

A test names its subjects with a marker, and takes `subject`. If it also takes `check`, the marker
works as `losscheck.parametrize_with_checks` does, and takes the same keywords:

    @pytest.mark.subjects([reference.verify, reference.verify_block])
    def test_verifiers(subject, check):
        check(subject)

With the option, the user's function replaces the subjects of its kind, and no other test runs.
"""

import pytest

from losscheck.errors import UsageError
from losscheck.plugin.parametrize import by_name, checks_by_id

AIMED = pytest.StashKey()


def pytest_addoption(parser):
    parser.getgroup("losscheck").addoption(
        "--losscheck-subject",
        metavar="FILE.py:FUNCTION",
        help="Run the suites on this function in place of the references.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "subjects(functions, **options): what a suite checks")
    if address := config.getoption("losscheck_subject", None):
        from losscheck.checks.kinds import kind_of
        from losscheck.subjects.function import load_function

        try:
            config.stash[AIMED] = load_function(address)
            kind_of(config.stash[AIMED])
        except UsageError as error:
            raise pytest.UsageError(str(error)) from error


def pytest_generate_tests(metafunc):
    if not (marker := metafunc.definition.get_closest_marker("subjects")):
        return
    subjects, options = by_name(marker.args[0]), marker.kwargs
    if aimed := metafunc.config.stash.get(AIMED, None):
        from losscheck.checks.kinds import kind_of

        if kind_of(aimed) in map(kind_of, subjects.values()):
            subjects, options = by_name(aimed), options | {"expected_failures": None}
    if "check" in metafunc.fixturenames:
        checks = checks_by_id(subjects, **options)
        values = [(check.subject, check) for check in checks.values()]
        metafunc.parametrize(["subject", "check"], values, ids=list(checks))
    else:
        metafunc.parametrize("subject", subjects.values(), ids=list(subjects))


def pytest_collection_modifyitems(config, items):
    if aimed := config.stash.get(AIMED, None):
        config.hook.pytest_deselected(items=[i for i in items if _subject_of(i) is not aimed])
        items[:] = [item for item in items if _subject_of(item) is aimed]


def _subject_of(item):
    if item.get_closest_marker("subjects"):
        return item.callspec.params["subject"]
