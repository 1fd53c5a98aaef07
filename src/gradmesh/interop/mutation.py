"""Operations that change a tensor, as functions followed by a write.

x[0].add_(y)   ->   row = add(select(x, 0), y);  x = x with its row 0 replaced
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

import gradmesh as gm
from gradmesh.interop.conversion import own_dtype
from gradmesh.interop.stand_ins import StandIn, is_traced, record, unrecorded

aten = torch.ops.aten
_IRREGULAR = {
    aten.normal_.default: aten.normal_functional.default,
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.pow_.Scalar: aten.pow.Tensor_Scalar,
    aten.embedding_renorm_.default: aten.embedding_renorm.default,
    aten._index_put_impl_.default: aten._index_put_impl.default,
}


def _inputs(op: Any) -> list[str]:
    return [str(x.type) for x in op._schema.arguments if not x.is_out]


@functools.cache
def functional_form(op: Any) -> Any:
    """The operation that returns what this one writes to its first argument or to `out`."""
    name = op.overloadpacket.__name__
    is_in_place = name.endswith("_") and not name.endswith("__")
    has_out = any(x.is_out for x in op._schema.arguments)
    if name in ("__ilshift__", "__irshift__"):
        name, is_in_place = name.replace("i", "", 1) + "_", True
    if op in _IRREGULAR or op.namespace != "aten" or not (is_in_place or has_out):
        return _IRREGULAR.get(op)
    family = getattr(aten, name[:-1] if is_in_place else name, None)
    for overload in family.overloads() if family else ():
        other = getattr(family, overload)
        is_function = torch._C._dispatch_has_kernel(other.name()) and not other._schema.is_mutable
        if is_function and _inputs(other) == _inputs(op):
            return other
    return None


def through(functional: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Do what `op` does, by way of its functional form."""
    kwargs = dict(kwargs)
    targets = [kwargs.pop(x.name) for x in op._schema.arguments if x.is_out] or [args[0]]
    if not all(isinstance(x, StandIn) for x in targets):
        raise gm.TraceError(
            f"{op} writes to a tensor that is not a parameter, buffer or argument of the model; "
            "register it with register_buffer"
        )
    found = functional(*args, **kwargs)
    for target, new in zip(targets, [found] if len(targets) == 1 else found, strict=True):
        fits = target.contents.spec.shape == new.contents.spec.shape
        is_resized = not fits and 0 in target.contents.spec.shape
        if torch.Tag.inplace_view in op.tags or is_resized:
            target.become(new)
            continue
        if not fits or not torch.can_cast(new.dtype, target.dtype):
            raise RuntimeError(
                f"{op} cannot write {new.dtype} of shape {tuple(new.shape)} to {target.dtype} of "
                f"shape {tuple(target.shape)}"
            )
        array = new.contents.read().astype(own_dtype(target.dtype))
        if is_traced(array.shape):
            array = gm.broadcast_to(array, target.contents.read().shape)
        is_recorded = torch.is_grad_enabled()
        target.contents.write(array if is_recorded else unrecorded(target.contents.read(), array))
        record(target, [new])
    return targets[0] if len(targets) == 1 else tuple(targets)


def merged(
    view: Callable[[gm.Array], gm.Array], whole: gm.Array, part: gm.Array, is_writable: bool
) -> gm.Array:
    """`whole`, with `part` in the place of a view of it."""
    result = gm.array(whole, order="C")
    if is_writable:
        view(result)[...] = part
    else:
        result.reshape(-1)[view(gm.arange(whole.size).reshape(whole.shape))] = part
    return result
