"""Mutants by cosmic-ray's operators, in a fixed random order, and private copies that hold one."""

import hashlib
import importlib
import math
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code
from cosmic_ray.operators.provider import OperatorProvider

from benchmarks.common import ROOT
from benchmarks.mutation.scope import SCOPE, subject_of

PACKAGE = ROOT / "losscheck"
_FIRST_SHARE = 0.35  # of the sites; the others are kept for the fresh sample

Copy = Callable[[str], ModuleType]
"""From a module's name within losscheck, its private copy."""


@dataclass(frozen=True)
class Mutant:
    file: str
    function: str
    subject: str
    line: int
    site: str  # the operator, number or condition that changes; edits elsewhere keep its name
    operator: str
    index: int  # among the operator's mutations at the site
    occurrence: int  # among those in the file
    siblings: int = 1  # the mutants of its site

    @property
    def name(self) -> str:
        return f"{self.site} {self.operator} {self.index}"

    @property
    def sample(self) -> str:
        return "first" if _uniform(self.site) < _FIRST_SHARE else "fresh"

    @property
    def turn(self) -> float:
        """When it is drawn. Every site is as likely to be next, whether it has one mutant or 11."""
        return -math.log(_uniform(self.name)) * self.siblings

    def source(self) -> str:
        original = (PACKAGE / self.file).read_text()
        return mutate_code(original, OperatorProvider()[self.operator](), self.occurrence)

    def change(self) -> tuple[str, str]:
        """The first line that differs, before and after."""
        texts = (PACKAGE / self.file).read_text(), self.source()
        pairs = zip(*(text.splitlines() for text in texts), strict=False)
        before, after = next(pair for pair in pairs if pair[0] != pair[1])
        return tuple(" ".join(line.split("  # ")[0].split()) for line in (before, after))


def population() -> list[Mutant]:
    return sorted((each for file in SCOPE for each in mutants_of(file)), key=lambda m: m.turn)


def mutants_of(file: str) -> list[Mutant]:
    text, provider, found = (PACKAGE / file).read_text(), OperatorProvider(), []
    lines, nodes = text.splitlines(), list(ast_nodes(get_ast(text)))
    for name in provider:
        if provider[name].arguments():  # these must be told which variable to change
            continue
        operator, seen = provider[name](), Counter()
        places = ((node, at) for node in nodes for at, _ in operator.mutation_positions(node))
        for occurrence, (node, (line, column)) in enumerate(places):
            function = definition.name.value if (definition := _function(node)) else ""
            if (subject := subject_of(file, function)) and not _inert(node):
                digest = hashlib.sha256(f"{lines[line - 1]} {column}".encode()).hexdigest()[:8]
                site = f"{file}:{function}:{digest}"
                found.append(
                    Mutant(file, function, subject, line, site, name, seen[site], occurrence)
                )
                seen[site] += 1
    sizes = Counter(each.site for each in found)
    return [replace(each, siblings=sizes[each.site]) for each in found]


def _function(node: Any) -> Any:
    if node.type == "decorator":
        return node.search_ancestor("decorated").children[-1]
    return node.search_ancestor("funcdef")


def _inert(node: Any) -> bool:
    """Whether it is in an annotation, or in the words of an error."""
    while (parent := node.parent) is not None:
        if parent.type in ("tfpdef", "raise_stmt"):
            return True
        if parent.type == "annassign" and node is parent.children[1]:
            return True
        if parent.type == "funcdef" and node is parent.annotation:
            return True
        node = parent
    return False


def _uniform(text: str) -> float:
    return (int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) + 0.5) / 2**48


@contextmanager
def private_copy(changed: dict[str, str]) -> Iterator[Copy]:
    """The reference code and the settings under another name, with the `changed` files' text.

    losscheck's judges go on using their own. Nothing is imported until it is asked for.
    """
    with tempfile.TemporaryDirectory(prefix="mutant_") as folder:
        name = Path(folder).name
        for path in (PACKAGE / "settings.py", *(PACKAGE / "reference").rglob("*.py")):
            file = path.relative_to(PACKAGE).as_posix()
            text = "" if path.name == "__init__.py" else changed.get(file) or path.read_text()
            target = Path(folder, name, file)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(
                re.sub(r"from losscheck(?=\.(reference|settings)\b)", f"from {name}", text)
            )
        sys.path.append(folder)
        try:
            yield lambda module: importlib.import_module(f"{name}.{module}")
        finally:
            sys.path.remove(folder)
            for module in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[module]
