"""Temporary changes to other modules, undone on every exit."""

from contextlib import ExitStack
from types import CellType
from typing import Any

_MISSING = object()


class Patches(ExitStack):
    """Each undo is registered before its change is made, so Ctrl-C cannot fall between them."""

    def attribute(self, owner: Any, name: str, value: Any) -> None:
        self.callback(_restore_attribute, owner, name, vars(owner).get(name, _MISSING))
        setattr(owner, name, value)

    def item(self, namespace: dict[str, Any], name: str, value: Any) -> None:
        self.callback(_restore_item, namespace, name, namespace.get(name, _MISSING), value)
        namespace[name] = value

    def cell(self, cell: CellType, value: Any) -> None:
        self.callback(_restore_cell, cell, cell.cell_contents, value)
        cell.cell_contents = value


def _restore_attribute(owner: Any, name: str, original: Any) -> None:
    if original is not _MISSING:
        setattr(owner, name, original)
    elif name in vars(owner):
        delattr(owner, name)


def _restore_item(namespace: dict[str, Any], name: str, original: Any, ours: Any) -> None:
    if namespace.get(name) is not ours:  # the subject has rebound its own variable
        return
    if original is _MISSING:
        del namespace[name]
    else:
        namespace[name] = original


def _restore_cell(cell: CellType, original: Any, ours: Any) -> None:
    if cell.cell_contents is ours:
        cell.cell_contents = original
