"""What kind of thing each torch function does, by name. A function in no list gets the cautious treatment."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from causalppl.program.tape.nodes import gather, substitute


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result says nothing of the values.
METADATA = _names("""
    shape size dim ndim ndimension numel nelement dtype device layout __len__ stride storage_offset
    is_floating_point is_complex is_contiguous is_cuda is_cpu is_meta is_sparse is_quantized is_nested is_leaf
    requires_grad grad_fn names element_size get_device result_type _version _cdata _base
""")
# The position of the argument that only lends its shape and type.
LENDS_SHAPE = {
    **dict.fromkeys(_names("zeros_like ones_like full_like empty_like"), 0),
    **dict.fromkeys(_names("new_zeros new_ones new_full new_empty new_tensor"), 0),
    **dict.fromkeys(_names("type_as expand_as view_as reshape_as to"), 1),
}
UNINITIALISED = _names("empty empty_like new_empty")
CONSTRUCTORS = _names("tensor as_tensor asarray new_tensor")
# Each element of the result is a copy of an element of the first argument.
MOVES = _names("""
    __getitem__ stack cat concat concatenate hstack vstack column_stack unbind split chunk tensor_split select
    narrow index_select gather take reshape view flatten ravel unflatten squeeze unsqueeze expand broadcast_to
    permute transpose swapaxes movedim t T mT flip roll repeat tile diagonal diag diag_embed tril triu
    contiguous clone detach atleast_1d atleast_2d expand_as view_as reshape_as
""")
PRODUCTS = _names("mul multiply __mul__ __rmul__")
MATRIX_PRODUCTS = _names("matmul __matmul__ mm mv dot")
REDUCTIONS = _names("sum mean prod logsumexp amax amin all any")
ELEMENTWISE = PRODUCTS | _names("""
    add sub subtract div divide true_divide floor_divide remainder fmod neg pow square sqrt rsqrt reciprocal
    __add__ __radd__ __sub__ __rsub__ __truediv__ __rdiv__ __rtruediv__ __floordiv__ __mod__ __pow__ __rpow__
    abs sign exp expm1 log log1p log2 log10 sin cos tan tanh atan erf sigmoid logit softplus relu leaky_relu
    silu gelu elu floor ceil round trunc clamp clip clamp_min clamp_max maximum minimum where lerp
    eq ne lt le gt ge __eq__ __ne__ __and__ __or__ __xor__ __invert__ logical_and logical_or logical_not
    logical_xor isnan float double long int bool to type_as
""")
RANDOM = _names("""
    rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson binomial
    normal_ uniform_ bernoulli_ exponential_ cauchy_ geometric_ log_normal_ random_ kaiming_uniform_
    _standard_gamma _sample_dirichlet gumbel_softmax
""")
DROPOUT = _names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
# These change a tensor in place, but none of the numbers in its memory.
RESHAPES_IN_PLACE = _names("squeeze_ unsqueeze_ t_ transpose_ requires_grad_ detach_ resize_ set_ __set__")
_AUGMENTED = _names("""
    __setitem__ __set__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__
""")
# vmap runs these unit by unit, but not their twins that return a new tensor.
_SLOW_IN_PLACE = _names("""
    clamp_ clip_ addcmul_ addcdiv_ addmm_ addmv_ addr_ lerp_ cumsum_ cumprod_ pow_ square_ div_ divide_ floor_divide_
    fmod_ remainder_ negative_ hypot_ xlogy_ eq_ ne_ lt_ le_ gt_ ge_ masked_fill_ scatter_ index_copy_ tril_ triu_
""")
_TWINS = {name: name[:-1] for name in _SLOW_IN_PLACE}
_TWINS |= {"__ipow__": "pow", "__imod__": "remainder", "__ifloordiv__": "floor_divide"}


def name_of(func: Any) -> str:
    """A function's name, or for a property's getter the property's."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether the call changes its first argument."""
    return (name[-1:] == "_" and name[-2:] != "__") or name in _AUGMENTED or bool(kwargs.get("inplace"))


@cache
def on_copy(func: Callable[..., Any]) -> Callable[..., Tensor]:
    """An in-place function as one that returns the changed tensor."""
    if twin := _TWINS.get(name_of(func)):
        return lambda target, *args, **kwargs: getattr(target, twin)(*args, **kwargs).to(target.dtype)

    def changed(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        copy = target.clone()
        # Under vmap, the copy must have a row per unit if anything written into it has.
        for other in gather((args, kwargs), Tensor):
            copy = copy + other.new_zeros((), dtype=copy.dtype, device=copy.device)
        func(copy, *args, **kwargs)
        return copy

    return changed


@cache
def one_result(func: Callable[..., Any], position: int) -> Callable[..., Tensor]:
    """A function with several results as one that returns a single one."""
    return lambda *args, **kwargs: gather([func(*args, **kwargs)], Tensor)[position]


def assemble(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """What `torch.tensor(data)` gives, without turning the tensors in `data` into Python numbers."""
    if isinstance(data, list | tuple):
        # torch.tensor takes any tensor with one element as a number.
        parts = substitute(data, Tensor, lambda part: part.reshape(()))
        return torch.stack([assemble(part, dtype, device) for part in parts])
    return torch.as_tensor(data).to(device, dtype, copy=True)


def spread(value: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The block that assigning `value` to a region of this shape writes."""
    block = torch.as_tensor(value, dtype=dtype, device=device)
    return block.reshape(block.shape[max(0, block.dim() - len(shape)) :]).expand(shape).clone()


def fill_where(target: Tensor, mask: Tensor, value: Any) -> Tensor:
    """What `target[mask] = value` gives for one number, without counting the elements that it picks."""
    mask = mask.reshape(mask.shape + (1,) * (target.dim() - mask.dim()))
    return torch.where(mask, torch.as_tensor(value, dtype=target.dtype, device=target.device), target)


def pick(sources: list[Tensor], index: Tensor) -> Tensor:
    """Elements of the sources laid end to end."""
    flat = [source.reshape(-1) for source in sources]
    return (flat[0] if len(flat) == 1 else torch.cat(flat))[index]
