"""Plain functions as subjects: finding one, and passing it the arguments that it names."""

import difflib
import functools
import hashlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from losscheck.errors import UsageError
from losscheck.subjects.tracebacks import describe_crash

_LOADED = "_losscheck_subject_"  # how the name of a module loaded from a file begins


@dataclass(frozen=True)
class Subject:
    function: Callable[..., Any]
    names: frozenset[str] = frozenset()  # the known names that it asks for
    bound: Mapping[str, Any] = field(default_factory=dict)  # those that a partial has fixed
    defaults: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()  # on parameters that look like misspelt known names
    carried: frozenset[str] = frozenset()  # the known names that it reads from each request

    @property
    def takes(self) -> frozenset[str]:
        """All that it is told, by argument or by request."""
        return self.names | self.carried

    @property
    def label(self) -> str:
        return (
            self.address
            or getattr(_innermost(self.function), "__qualname__", None)
            or (type(_innermost(self.function)).__qualname__)
        )

    @property
    def package(self) -> str:
        """The top-level package or module that defines it."""
        return (getattr(_innermost(self.function), "__module__", None) or "").partition(".")[0]

    @property
    def expression(self) -> str:
        """How Python code would name it, with the keywords that a partial has bound."""
        if not self.address and (variable := _variable_of(self.function)):
            return variable
        name = self.label.rpartition(":")[2].rpartition("<locals>.")[2]
        if self.address or not (bound := _bound_keywords(self.function)):
            return name
        plain = (int, float, str, list, dict, type(None))
        shown = (f"{key}={repr(v) if isinstance(v, plain) else '...'}" for key, v in bound.items())
        return f"partial({name}, {', '.join(shown)})"

    @property
    def address(self) -> str | None:
        """The FILE.py:FUNCTION that `load_function` would find it under, if there is one."""
        home = getattr(_innermost(self.function), "__module__", "")
        for name in (*(name for name in list(sys.modules) if name.startswith(_LOADED)), home):
            module = sys.modules.get(name)
            if module is None or not (file := getattr(module, "__file__", None)):
                continue
            for attribute, value in vars(module).items():
                if value is self.function:
                    inside = Path(file).is_relative_to(Path.cwd())
                    return f"{os.path.relpath(file) if inside else file}:{attribute}"
        return None

    @property
    def source_digest(self) -> str | None:
        """A hash of the file that defines it, if there is one, whatever its line endings."""
        function = _innermost(self.function)
        try:
            file = inspect.getfile(function if inspect.isroutine(function) else type(function))
            return hashlib.sha256(Path(file).read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        except (TypeError, OSError):
            return None

    def __call__(self, available: Mapping[str, Any]) -> Any:
        """Call it with those of `available` that it names."""
        result = self.function(**{name: available[name] for name in self.names})
        return list(result) if isinstance(result, Iterator) else result  # its body runs only now


def bind(function: Callable[..., Any], known: Collection[str]) -> Subject:
    """Read which of the `known` arguments `function` names."""
    bound = _bound_keywords(function)
    names, defaults, notes = set(), {}, []
    parameters = parameters_of(function)
    unnamed = [name for name in known if name not in parameters]
    for name, parameter in parameters.items():
        if name in bound:
            continue
        has_default = parameter.default is not parameter.empty
        if name not in known:
            close = difflib.get_close_matches(name, unnamed, n=1, cutoff=0.8)
            hint = f" (did you mean {close[0]!r}?)" if close else ""
            if not has_default:
                raise UsageError(
                    f"the subject names an unknown argument {name!r}{hint}; give it a default, or "
                    f"use one of: {', '.join(known)}"
                )
            if close:
                notes.append(f"The unknown argument {name!r} kept its default{hint}.")
        elif parameter.kind is parameter.POSITIONAL_ONLY:
            raise UsageError(f"arguments are passed by keyword, but {name!r} is positional-only")
        else:
            names.add(name)
            if has_default:
                defaults[name] = parameter.default
    fixed = {name: value for name, value in bound.items() if name in known}
    return Subject(function, frozenset(names), fixed, defaults, tuple(notes))


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The named parameters of `function`: `*args` and `**kwargs` name nothing."""
    try:
        # A torch module hides the signature of its `forward` behind `__call__(*args, **kwargs)`.
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError) as error:
        raise UsageError(f"the subject must be a function with a signature: {error}") from error
    return {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def load_function(address: str) -> Callable[..., Any]:
    """The function at FILE.py:FUNCTION. The file may import its neighbours."""
    file, _, name = address.rpartition(":")
    if not file.endswith(".py") or not name:
        raise UsageError(f"expected FILE.py:FUNCTION, not {address!r}")
    path = Path(file).resolve()
    if not path.is_file():
        raise UsageError(f"no such file: {file}")
    try:
        module = _import_file(path)
    except (Exception, SystemExit) as error:
        raise UsageError(describe_crash(f"importing {file}", error)) from error
    function = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"{file} has no function named {name!r}")
    return function


def show_call(subject: Subject, arguments: Mapping[str, Any]) -> str:
    """The call, with small inputs in full and large ones by their shape."""
    shown = (f"{name}={_show(arguments[name])}" for name in arguments if name in subject.names)
    return f"{subject.label.rpartition(':')[2]}({', '.join(shown)})"


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        if value.numel() > 24:
            return f"<{str(value.dtype).removeprefix('torch.')} {list(value.shape)}>"
        return str(
            (
                value.cpu().double().round(decimals=4) if value.is_floating_point() else value
            ).tolist()
        )
    if value is None or isinstance(value, int | float | dict | Sequence):
        text = repr(value)
        return text if len(text) <= 120 else f"{text[:117]}..."
    return "..."


def _import_file(path: Path) -> Any:
    package = [path.stem]
    root = path.parent
    while (root / "__init__.py").is_file():
        package.insert(0, root.name)
        root = root.parent
    for folder in (Path.cwd(), path.parent, root):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    if len(package) > 1:  # inside a package, where it may use relative imports
        module = importlib.import_module(".".join(package))
        if Path(module.__file__ or "").resolve() == path:
            return module
    name = _LOADED + path.stem
    if name in sys.modules:  # a subject keeps its address when its baseline's file is loaded
        sys.modules[f"{name}_before"] = sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _variable_of(function: Any) -> str | None:
    """The name under which the nearest caller outside losscheck holds it."""
    for frame, _ in traceback.walk_stack(None):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("losscheck", "multiprocessing"):
            held = frame.f_globals | dict(frame.f_locals)
            names = (name for name, value in held.items() if value is function)
            return next((name for name in names if name.isidentifier()), None)
    return None


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _bound_keywords(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function, stop=lambda f: isinstance(f, functools.partial))
    if isinstance(function, functools.partial):
        return _bound_keywords(function.func) | function.keywords
    return {}
