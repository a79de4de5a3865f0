"""Every private name of Pyro and torch that causalppl relies on. tests/test_private.py checks each."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pyro.params.param_store import _MODULE_NAMESPACE_DIVIDER
from pyro.poutine import runtime
from pyro.poutine.util import site_is_subsample
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch import vmap
from torch.utils._python_dispatch import TorchDispatchMode

Message = dict[str, Any]

#: Pyro's handlers, outermost first. All threads share it.
HANDLERS: list[Any] = runtime._PYRO_STACK
#: The key of `msg["infer"]` that marks a `pyro.deterministic` site.
DETERMINISTIC = "_deterministic"
#: The attribute that says whether a distribution checks its parameters and values.
VALIDATES = "_validate_args"
#: The torch function by which it does.
VALIDATION = "_is_all_true"
#: A context in which no torch function mode sees what is computed.
unrecorded = torch._C.DisableTorchFunction
#: Whether a `torch.func` transform, such as vmap, is running.
inside_transform = torch._C._are_functorch_transforms_active


def subsample_sizes(msg: Message) -> tuple[int, int] | None:
    """For the message by which a plate picks its rows, the number of rows and how many it picks."""
    if not site_is_subsample(msg):
        return None
    size, picked = msg["fn"].size, msg["fn"].subsample_size
    return int(size), int(size if picked is None else min(size, picked))


@contextmanager
def fresh_plates() -> Iterator[None]:
    """Let a story number its plate dimensions as if no caller had a plate open."""
    allocator = runtime._DIM_ALLOCATOR
    outer, allocator._stack = allocator._stack, []
    try:
        yield
    finally:
        allocator._stack = outer


def flat_vmap(function: Callable[..., Any], batches: Sequence[torch.Tensor], randomness: str) -> Any:
    """`torch.vmap` for a function that gives a tensor or a list of them. Parsing nests is most of its cost."""
    vmap.lazy_load_decompositions()
    [size] = {batch.shape[0] for batch in batches}
    with vmap.vmap_increment_nesting(size, randomness) as level:
        results = function(*(_add_batch_dim(batch, 0, level) for batch in batches))
        if isinstance(results, torch.Tensor):
            return _remove_batch_dim(results, level, size, 0)
        return [_remove_batch_dim(result, level, size, 0) for result in results]


class KernelMode(TorchDispatchMode):
    """A context that sees each kernel that torch runs, those of the backward pass too."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first kernel imports the compiler, which takes a second.


def written_arguments(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a kernel writes to."""
    declared = kernel._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return [given.get(argument.name) for argument in declared if argument.alias_info and argument.alias_info.is_write]


def quick_form(kernel: Any) -> Any:
    """The function that torch offers under a kernel's name, if any. It parses its arguments much faster."""
    name = kernel.overloadpacket.__name__
    return getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)


def plain_name(name: str) -> str:
    """A parameter's name, with a dot where `pyro.module` joins the module's name to the weight's."""
    return name.replace(_MODULE_NAMESPACE_DIVIDER, ".")


def forget_caches(state: dict[str, Any]) -> None:
    """Clear, among a transform's attributes, what it remembers of its last call and of its inverse."""
    state |= {name: None for name in state if name.startswith("_cache") and name != "_cache_size"}
    state["_cached_x_y"] = None, None
    if isinstance(state.get("_inv"), weakref.ref):  # Newer versions of torch hold it directly.
        state["_inv"] = None


def mask_of(distribution: Any) -> Any:
    """What was given to `.mask(...)` to make this distribution, or None."""
    return getattr(distribution, "_mask", None)


def base_of(tensor: Any) -> Any:
    """The tensor that this one is a view of, or None."""
    return tensor._base
