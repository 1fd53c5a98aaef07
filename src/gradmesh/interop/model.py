"""`from_torch`: a PyTorch module as a function of its parameters."""

import functools
import itertools
import random
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.utils.checkpoint

import gradmesh as gm
from gradmesh.api.autodiff import side_state
from gradmesh.api.python.session import current_session
from gradmesh.api.scope import demanded, is_eager
from gradmesh.interop import containers, custom_functions
from gradmesh.interop.conversion import to_array, to_tensor
from gradmesh.interop.interpreter import Interpreter
from gradmesh.interop.stand_ins import StandIn
from gradmesh.interop.traced_numbers import unwrapped
from gradmesh.ir import Var

# A call puts stand-ins into the module, and changes some of PyTorch's global settings.
_calling = threading.RLock()


class _Keys:
    """The random keys of one call. The first that is asked for advances the model's own."""

    def __init__(self, model: Model, given: gm.Array | None) -> None:
        self._model, self._count = model, itertools.count()
        # As tensors, they outlive a checkpoint in which they are made.
        self._first = None if given is None else StandIn.of(_as_array(given))
        self.following: StandIn | None = None

    def __call__(self) -> gm.Array:
        if self._first is None:
            self._first, self.following = map(StandIn.of, gm.random.split(self._model.key))
        return gm.random.fold_in(self._first.contents.read(), next(self._count))


class _Arguments:
    """The stand-ins for a call's arguments, and the way back."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, StandIn]] = {}
        self._sources: dict[int, Any] = {}

    def enter(self, x: Any) -> Any:
        # A number among a compiled function's arguments is a Python number to the module.
        if isinstance(x, gm.Array) and x.weak:
            value = x._read()
            varies = isinstance(value, Var) and value.builder.carries_derivative(value)
            if not varies and (number := demanded(value)):
                return number.whole().item()
        if isinstance(x, np.generic):
            return x
        if id(x) not in self._made:
            tensor = StandIn.of(_as_array(x))
            self._made[id(x)], self._sources[id(tensor)] = (x, tensor), x
        return self._made[id(x)][1]

    def leave(self, x: Any) -> Any:
        source = self._sources.get(id(x))
        if isinstance(source, gm.Array) or (source is not None and not x.contents.root.writes):
            return source
        return _as_array(x) if isinstance(x, StandIn) else x

    def write_back(self, direct: Iterable[Any]) -> None:
        """A trace cannot write to host memory, but within objects `leave` has replaced that."""
        ids = set(map(id, direct))
        for source, tensor in self._made.values():
            is_writable = isinstance(source, gm.Array) or is_eager() or id(source) in ids
            if tensor.contents.root.writes and is_writable:
                new = tensor.contents.root.read()
                source[...] = to_tensor(new) if isinstance(source, torch.Tensor) else new


def _as_array(x: Any) -> gm.Array:
    if isinstance(x, StandIn):
        return x.contents.read().copy()
    return to_array(x) if isinstance(x, torch.Tensor) else gm.asarray(unwrapped(x))


class Model:
    """A PyTorch module as a gradmesh function: `model(parameters, *args, **kwargs)`.

    Attributes:
        module: The module. Its code runs at each eager call, and once for each trace.
        parameters: Copies of its parameters, by PyTorch's names. Tied ones appear once.
        buffers: Copies of its buffers. Calls update them in place, as they would the module's.
        key: The random key for dropout. Each call that draws from it advances it in place.
    """

    def __init__(self, module: Any, seed: int) -> None:
        self.module = module
        self.parameters = {name: to_array(x) for name, x in module.named_parameters()}
        self.buffers = {name: to_array(x) for name, x in module.named_buffers()}
        self.key = gm.array(gm.random.key(seed))
        self._modules = list(module.modules())
        self._names = {id(own): name for name, own in module.named_modules()}
        # Where the module keeps each tensor. It may drop the values, as by `module.to("meta")`.
        self._first_names = _first_names(module.named_parameters(remove_duplicate=False))
        self._first_names |= _first_names(module.named_buffers(remove_duplicate=False))
        self._holders = {name: _holder(module, name) for name in self._first_names}
        self._parameter_names = dict.fromkeys(self.parameters)

    def _original(self, name: str) -> Any:
        holder, key = self._holders[name]
        return holder._parameters[key]

    def _frozen(self) -> list[str]:
        return [name for name in self._parameter_names if not self._original(name).requires_grad]

    @property
    def trainable(self) -> dict[str, gm.Array]:
        """The parameters that are not frozen with `requires_grad_(False)`."""
        return {k: x for k, x in self.parameters.items() if self._original(k).requires_grad}

    @property
    def training(self) -> bool:
        return bool(self.module.training)

    def train(self, mode: bool = True) -> Model:
        """Put the module into training mode. Compiled functions follow the change."""
        self.module.train(mode)
        return self

    def eval(self) -> Model:
        return self.train(False)

    def state_dict(self, parameters: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The arrays that PyTorch would save, tied ones once, for `gm.save_safetensors`."""
        saved = self.module.state_dict(keep_vars=True)
        return {k: x for k, x in (self._completed(parameters) | self.buffers).items() if k in saved}

    def to_torch(self, parameters: Mapping[str, Any] | None = None) -> Any:
        """Write the parameters and buffers into the module, and return it.

        In a job, every process calls this, and each gets all the weights.
        """
        with _calling, torch.no_grad():
            state = {name: to_tensor(x) for name, x in self.buffers.items()}
            for name, x in self._completed(parameters).items():
                if (old := self._original(name)).is_meta:
                    state[name] = torch.nn.Parameter(to_tensor(x), old.requires_grad)
                else:
                    state[name] = old.copy_(to_tensor(x))
            for name, first in self._first_names.items():
                setattr(*self._holders[name], state[first])
        return self.module

    def _completed(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """All parameters. Frozen ones may be left out of those that are given."""
        given = self.parameters if given is None else given
        if not isinstance(given, Mapping):
            raise TypeError(
                f"a model takes a dict of parameters first, as in model(model.parameters, x); got "
                f"a {type(given).__name__}"
            )
        unknown = [name for name in given if name not in self._parameter_names]
        absent = [
            k for k in self._parameter_names if k not in given and self._original(k).requires_grad
        ]
        if unknown or absent:
            fault = f"has no parameter {unknown[0]!r}" if unknown else f"needs {absent[0]!r} too"
            raise ValueError(f"{type(self.module).__name__} {fault}; see model.parameters")
        for name, x in given.items():
            if np.shape(x) != (shape := tuple(self._original(name).shape)):
                raise ValueError(f"the parameter {name!r} needs shape {shape}, got {np.shape(x)}")
        return {k: given[k] if k in given else self.parameters[k] for k in self._parameter_names}

    def _settings(self) -> Hashable:
        """What a trace depends on, apart from its arguments and the values of arrays."""
        modes, frozen = bytes([x.training for x in self._modules]), self._frozen()
        arrays = self.key, *self.buffers.values(), *map(self.parameters.get, frozen)
        return modes, *frozen, *map(id, arrays)

    def _guard_trace(self) -> None:
        session = current_session()
        if session is not None and (outside := session.outside) is not None:
            outside.holder(self, "a model's mode or buffers")
            name = outside.name_of(self)
            assert name is not None
            outside.require(name, "{0}._settings() == {1}", self._settings())

    @contextmanager
    def _prepared(self, interpreter: Callable[[], Interpreter]) -> Iterator[None]:
        with ExitStack() as stack:
            for own in self._modules:
                if own._backward_hooks or own._backward_pre_hooks:
                    raise NotImplementedError(
                        f"gm.from_torch lacks the backward hooks of {type(own).__name__}; call "
                        "register_hook on a tensor in its forward pass"
                    )
                # No stand-in may stay, not even one that `forward` keeps in a plain attribute.
                for fields in (vars(own), own._parameters, own._buffers):
                    stack.callback(_restore, fields, dict(fields))
            # Libraries then avoid branches on data, as they do for torch.export.
            if not is_eager():
                flags = torch.compiler._IS_COMPILING, torch.compiler._IS_EXPORTING
                stack.enter_context(torch.compiler._session_flags(*flags))
            apply = classmethod(functools.partial(custom_functions.applied, interpreter))
            stack.enter_context(patch.object(torch.autograd.Function, "apply", apply))
            stack.enter_context(patch.object(torch, "cond", custom_functions.cond))
            hooking = StandIn, "register_hook", custom_functions.register_hook
            stack.enter_context(patch.object(*hooking))
            recomputing = torch.utils.checkpoint, "_checkpoint_impl", custom_functions.checkpoint
            stack.enter_context(patch.object(*recomputing))
            stack.enter_context(patch.object(torch.backends.mha, "_is_fastpath_enabled", False))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            before = None if is_eager() else _generator_states()
            yield
            if before is not None and before != _generator_states():
                raise gm.TraceError(
                    f"{type(self.module).__name__} draws from Python's or NumPy's random numbers, "
                    "which a trace would fix; use torch.rand, or pass the draws as an argument"
                )

    def __call__(
        self, parameters: Mapping[str, Any], /, *args: Any, random_key: Any = None, **kwargs: Any
    ) -> Any:
        """The module's result, with arrays in place of tensors.

        Args:
            parameters: Arrays like `model.parameters`, in any layouts.
            *args: The module's arguments. Arrays stand for tensors.
            random_key: A key for dropout, to use in place of `model.key`.
            **kwargs: The module's other arguments.
        """
        keys, arguments = _Keys(self, random_key), _Arguments()
        direct = *args, *kwargs.values()
        interpreter = functools.partial(Interpreter, self._names, keys)
        with _calling, self._prepared(interpreter):
            self._guard_trace()
            state = {name: StandIn.of(x) for name, x in self.buffers.items()}
            for name, x in self._completed(parameters).items():
                is_trained = self._original(name).requires_grad
                array = _as_array(x) if is_trained else gm.stop_gradient(_as_array(x))
                state[name] = StandIn.of(array, is_trained)
                if hooks := self._original(name)._backward_hooks:
                    custom_functions.add_hooks(state[name], hooks)
            before = {name: x.contents for name, x in state.items()}
            for name, first in self._first_names.items():
                holder, key = self._holders[name]
                (holder._buffers if first in self.buffers else holder._parameters)[key] = state[
                    first
                ]
            args, kwargs = containers.replaced(arguments.enter, (args, kwargs))
            try:
                with interpreter().running():
                    result = self.module(*args, **kwargs)
            finally:
                containers.replaced(arguments.leave, (args, kwargs))
            state |= {name: getattr(*self._holders[name]) for name in self.buffers}
            result = containers.replaced(_as_array, result)
            containers.register_classes(result)
        arguments.write_back(direct)
        for name, contents in before.items():
            if contents.writes or getattr(state[name], "contents", None) is not contents:
                self._store(name, parameters, gm.stop_gradient(_as_array(state[name])))
        if keys.following is not None:
            side_state.update(self.key, keys.following.contents.read())
        return result

    def _store(self, name: str, parameters: Mapping[str, Any], new: gm.Array) -> None:
        old = (self.parameters | dict(parameters) | self.buffers)[name]
        if old.shape == new.shape:
            side_state.update(old, new)
        elif is_eager() and name in self.buffers:
            self.buffers[name] = gm.array(new)
        else:
            raise gm.TraceError(
                f"the module changes the shape of {name!r} from {old.shape} to {new.shape}, which "
                "compiled code cannot; call it eagerly once with such arguments"
            )

    def __repr__(self) -> str:
        count = sum(x.size for x in self.parameters.values())
        return f"Model({type(self.module).__name__}, {count:,} weights)"


def _generator_states() -> Hashable:
    _, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), *position


def _holder(module: Any, name: str) -> tuple[Any, str]:
    path, _, key = name.rpartition(".")
    return module.get_submodule(path), key


def _first_names(tensors: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """For each name, the first of those that are tied to it."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(x), name) for name, x in tensors}


def _restore(fields: dict[str, Any], saved: dict[str, Any]) -> None:
    fields.update(saved)
    for name in fields.keys() - saved.keys():
        del fields[name]


def from_torch(module: Any, *, seed: int = 0) -> Model:
    """A PyTorch module as a function that shards, differentiates and compiles.

    Args:
        module: A `torch.nn.Module`. Its weights are copied, and `Model.to_torch` writes them back.
        seed: The seed of `model.key`, for dropout.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch needs a torch.nn.Module, got a {type(module).__name__}")
    return Model(module, seed)
