"""Calls that take functions: a `torch.autograd.Function` becomes a `custom_vjp`, `torch.cond` a
`gm.cond`, and PyTorch's `checkpoint` a `gm.checkpoint`."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, _is_setup_context_defined

import gradmesh as gm
from gradmesh.interop.conversion import to_array
from gradmesh.interop.interpreter import Interpreter
from gradmesh.interop.stand_ins import Contents, StandIn, changed_contents, each
from gradmesh.ir import current_builder


class _Context(FunctionCtx):  # type: ignore[misc]
    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(getattr(self, "to_save", ()))


def _array(x: Any) -> Any:
    return x.contents.read() if isinstance(x, StandIn) else x


def _tensor(x: Any) -> Any:
    return StandIn.of(x) if isinstance(x, gm.Array) else x


def _holds_tensors(x: Any) -> bool:
    return any(isinstance(own, StandIn) for own in (x if isinstance(x, tuple | list) else [x]))


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return x if isinstance(x, tuple) else (x,)


def cond(condition: Any, if_true: Any, if_false: Any, operands: Any = ()) -> Any:
    def branch(function: Any) -> Callable[[], Any]:
        return lambda: gm.tree.map(_array, function(*operands))

    holds = condition.contents.read().reshape(()) if isinstance(condition, StandIn) else condition
    return gm.tree.map(_tensor, gm.cond(holds, branch(if_true), branch(if_false)))


class _Hooked(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, hooks: Any) -> Any:
        context.hooks = hooks
        return x

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        for hook in context.hooks.values():
            cotangent = cotangent if (changed := hook(cotangent)) is None else changed
        return cotangent, None


def add_hooks(x: StandIn, hooks: Any) -> None:
    """What reads the tensor from now on sends its cotangent through these hooks."""
    x.contents.hold(_Hooked.apply(x, hooks).contents.read())


def register_hook(x: StandIn, hook: Callable[[Any], Any]) -> Any:
    handle = torch.utils.hooks.RemovableHandle(hooks := OrderedDict[int, Any]())
    hooks[handle.id] = hook
    add_hooks(x, hooks)
    return handle


def checkpoint(function: Any, args: Any, kwargs: Any, **_: Any) -> Any:
    """Its results are all the tensors that outlive it, such as buffers and what hooks have kept."""
    if current_builder() is None or not torch.is_grad_enabled():
        return function(*args, **kwargs)
    result, survivors = None, list[Contents]()

    def run() -> list[gm.Array]:
        nonlocal result
        with changed_contents() as changed:
            result = function(*args, **kwargs)
        survivors.extend(changed.values())
        return [x.held for x in survivors]

    for array, contents in zip(gm.checkpoint(run)(), survivors, strict=True):
        contents.hold(array)
        contents.repeated = None
    return result


def applied(interpreter: Callable[[], Interpreter], function: Any, *args: Any) -> Any:
    """What `function.apply(*args)` gives."""
    positions = [p for p, x in enumerate(args) if isinstance(x, StandIn)]
    # What the last forward pass left, apart from its tensors.
    last: dict[str, Any] = {}

    def forward(*arrays: gm.Array) -> tuple[list[Any], Any]:
        own = dict(zip(positions, map(StandIn.of, arrays), strict=True))
        inputs = tuple(own.get(p, x) for p, x in enumerate(args))
        context = _Context()
        context.needs_input_grad = tuple(
            p in own and x.is_floating_point() for p, x in enumerate(args)
        )
        with interpreter().running():
            if _is_setup_context_defined(function.setup_context):
                function.setup_context(context, inputs, found := function.forward(*inputs))
            else:
                found = function.forward(context, *inputs)
        if any(x.contents.writes for x in own.values()):
            raise NotImplementedError(
                f"gm.from_torch lacks functions that change their inputs, as {function.__name__} "
                "does; let it return a new tensor"
            )
        last.update(found=found, fields=vars(context))
        saved = {name: each(_array, x) for name, x in vars(context).items() if _holds_tensors(x)}
        return [_array(x) for x in _as_tuple(found) if isinstance(x, StandIn)], saved

    def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        context, given = _Context(), iter(cotangents)
        context.__dict__.update(last["fields"] | {k: each(_tensor, x) for k, x in saved.items()})
        outputs = _as_tuple(last["found"])
        seeds = [_tensor(next(given)) if isinstance(x, StandIn) else None for x in outputs]
        with interpreter().running():
            found = _as_tuple(function.backward(context, *seeds))
            fitted = [
                None
                if found[p] is None or not args[p].is_floating_point()
                else found[p].sum_to_size(args[p].shape).to(args[p].dtype)
                for p in positions
            ]
        return tuple(to_array(x) if type(x) is torch.Tensor else _array(x) for x in fitted)

    rule = gm.custom_vjp(lambda *arrays: forward(*arrays)[0])
    rule.defvjp(forward, backward)
    arrays = rule(*(_array(args[p]) for p in positions))
    results = iter(arrays if torch.is_grad_enabled() else gm.stop_gradient(arrays))
    outputs = [
        _tensor(next(results)) if isinstance(x, StandIn) else x for x in _as_tuple(last["found"])
    ]
    return tuple(outputs) if isinstance(last["found"], tuple) else outputs[0]
