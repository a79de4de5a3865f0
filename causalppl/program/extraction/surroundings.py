"""Everything outside a story that it can read: closures, globals, arguments and parameters."""

from __future__ import annotations

import sys
import sysconfig
import types
from argparse import Namespace
from collections import deque
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch

from causalppl.program.stray import GENERATORS
from causalppl.program.tape.nodes import content
from causalppl.program.tape.template import attributes

_MOST_OBJECTS = 200_000
_READ_WHOLE = 100_000  # Larger arrays are known by identity and a sample of their elements.
_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = (
    *(Path(module.__file__ or "").parent for module in (torch, pyro, np)),
    *(_PACKAGE / part for part in ("program", "inference", "model.py")),
)
# Names that occur together in a function that runs tensors where the tape cannot see them.
_HIDING = [{"torch", "vmap"}, {"torch", "jit"}, {"backward", "grad"}]
_HIDING += [{"func", name} for name in ("grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "vjp")]
_TOO_LONG_TO_FOLLOW = ("matplotlib", "networkx", "opt_einsum", "pandas", "scipy", "sklearn", "statsmodels", "tqdm")


@cache
def is_users(filename: str) -> bool:
    """Whether code in this file belongs to the story, rather than to Python or a library under it."""
    standard = filename.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in filename
    return not standard and not any(Path(filename).is_relative_to(library) for library in _LIBRARIES)


def is_followed(scope: dict[str, Any]) -> bool:
    """Whether the code that has these globals is followed by instruction. Other code counts as using all it gets."""
    return _is_followed(scope.get("__name__"), scope.get("__file__"))


@cache
def _is_followed(module: str | None, file: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package in _TOO_LONG_TO_FOLLOW or package.startswith("namedtuple_"):
        return False
    return is_users(file) if file else package not in sys.stdlib_module_names


def closed_over(function: types.FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        try:
            contents.append(cell.cell_contents)
        except ValueError:  # The name is not bound yet.
            continue
    return contents


class Surroundings:
    """`fingerprint` changes when the story might; it might compare values with `numbers` and `texts`."""

    def __init__(self, program: object) -> None:
        self.numbers: dict[float, None] = {}
        self.texts: dict[str, None] = {}
        self.generators: list[Any] = []
        #: Whether it has compiled code or a transform of functions, inside which the tape sees nothing.
        self.hides_tensors = False
        self._hiding: set[str] = set()  # A class's other methods, such as one that trains it, do not count.
        self._called = {"__call__", "forward"}
        self._marks: list[object] = []
        self._home: str | None = None  # the package of the story itself, which may be an installed one
        pending: list[Any] = [dict(pyro.get_param_store().named_parameters()), program]
        seen: dict[int, object] = {}
        while pending and len(self._marks) < _MOST_OBJECTS:
            item = pending.pop()
            if isinstance(item, (int, float, str, bytes, np.generic, type(None))):
                self._marks.append(repr(item))
                if isinstance(item, (int, float)) and abs(item) <= 1e7:
                    self.numbers[float(item)] = None
                elif isinstance(item, str):
                    self.texts[item] = None
            elif id(item) not in seen:
                seen[id(item)] = item
                self._marks.append(type(item))
                pending.extend(self._parts(item))
        self.hides_tensors |= not self._hiding.isdisjoint(self._called)
        self.fingerprint = hash(tuple(self._marks))

    def _parts(self, item: Any) -> list[Any]:
        if isinstance(item, (list, tuple, set, frozenset, deque)):
            return [len(item), *item]
        if isinstance(item, dict):
            return [*item, *item.values()]
        if isinstance(item, torch.Tensor):
            step = 1 + item.numel() // _READ_WHOLE
            self._marks.append(content(item.detach().reshape(-1)[::step]) if not item.is_sparse else id(item))
            return []
        if isinstance(item, np.ndarray):
            self._marks.append((item.shape, item.flat[:: 1 + item.size // _READ_WHOLE].tobytes()))
            return []
        self.hides_tensors |= isinstance(item, torch.jit.ScriptFunction | torch.jit.ScriptModule)
        if isinstance(item, GENERATORS):
            self.generators.append(item)
            return []
        if isinstance(item, partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, types.MethodType | types.BuiltinMethodType):
            self._called.add(getattr(item, "__name__", ""))
            return [getattr(item, "__func__", None), item.__self__]
        if isinstance(item, types.FunctionType):
            return self._read_by(item)
        if isinstance(item, type):
            members = [value for key, value in vars(item).items() if key[:2] != "__" or callable(value)]
            return [*members, *item.__bases__] if self._is_own(item.__module__) else []
        if hasattr(type(item), "to_numpy"):
            return [item.to_numpy()]
        standard = type(item).__module__.partition(".")[0] in sys.stdlib_module_names
        if not standard or isinstance(item, types.SimpleNamespace | Namespace):
            return [type(item), *attributes(item).values()]
        return []

    def _is_own(self, module: str | None) -> bool:
        """Whether a module is the user's work, whose globals may change, rather than an installed library."""
        package = (module or "").partition(".")[0]
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        return package == self._home or (
            package not in sys.stdlib_module_names and is_users(file) and "-packages" not in file
        )

    def _read_by(self, function: types.FunctionType) -> list[Any]:
        self.hides_tensors |= str(function.__globals__.get("__name__")).startswith("torch._functorch")
        parts: list[Any] = [function.__defaults__, function.__kwdefaults__, *closed_over(function)]
        if is_users(function.__code__.co_filename) and self._home is None:
            self._home = (function.__module__ or "").partition(".")[0]
        if is_users(function.__code__.co_filename) and self._is_own(function.__module__):
            self._marks.append(id(function.__code__))
            names, numbers, texts = _mentions(function.__code__)
            self._called.update(names)
            if any(some.issubset(names) for some in _HIDING):
                self._hiding.add(function.__name__ if _is_method(function) else "__call__")
            self.numbers.update(dict.fromkeys(numbers))
            self.texts.update(dict.fromkeys(texts))
            found = [function.__globals__[name] for name in names if name in function.__globals__]
            for module in [part for part in found if isinstance(part, types.ModuleType)]:
                if self._is_own(module.__name__):
                    found += [v for name, v in vars(module).items() if name in names or isinstance(v, int | float)]
            parts += found
        return parts


def _is_method(function: types.FunctionType) -> bool:
    owner = function.__qualname__.rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>")


@cache
def _mentions(code: types.CodeType) -> tuple[tuple[str, ...], tuple[float, ...], tuple[str, ...]]:
    """The global or attribute names, the numbers and the strings in a function and those nested in it."""
    names, numbers, texts, pending = dict[str, None](), dict[float, None](), dict[str, None](), [code]
    while pending:
        item = pending.pop()
        if isinstance(item, types.CodeType):
            names.update(dict.fromkeys(item.co_names))
            pending.extend(item.co_consts)
        elif isinstance(item, tuple | frozenset):
            pending.extend(item)
        elif isinstance(item, int | float) and abs(item) <= 1e7:
            numbers[float(item)] = None
        elif isinstance(item, str):
            texts[item] = None
    return tuple(names), tuple(numbers), tuple(texts)
