"""A function traced for one signature, and calling it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.compile.asynchronous import current_queue
from gradmesh.api.compile.signature import is_static, unwrapped
from gradmesh.api.operands import as_array, is_weak, value_of
from gradmesh.api.ownership import is_private
from gradmesh.api.scope import CompileScope, concrete, untraced
from gradmesh.backends.build import build
from gradmesh.backends.lowered import Executable, Lowered
from gradmesh.errors import TraceError
from gradmesh.ir import Builder, Constant, Value, Values, building
from gradmesh.ir.stages import after
from gradmesh.ir.values import Spoiled
from gradmesh.runtime.deadlines import compiling
from gradmesh.runtime.memory import copied
from gradmesh.transforms.autodiff.reverse_calls import compiled_call
from gradmesh.transforms.effects import has_callbacks
from gradmesh.transforms.simplify import simplify
lazy from gradmesh.backends.native.runtime.ctrl_c import Overwriting


@contextmanager
def _uncollected() -> Iterator[None]:
    """Nearly all that compiling makes lives until it ends, so collections would only rescan it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _write_all(writes: Sequence[tuple[Any, Value]]) -> None:
    for target, value in writes:
        if isinstance(target, Array):
            target._write(value)
        else:
            target[...] = concrete(value).whole()


class _Slot(NamedTuple):
    """The place of an array among the results."""

    weak: bool


class Specialization:
    """The program takes the arguments, then the captured arrays, then fixed values. It returns
    the results, then the new values of the arrays that the function wrote to."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: tree.Structure,
        inputs: Sequence[Constant],
    ) -> None:
        with compiling(), untraced(), _uncollected():
            self._trace(function, leaves, structure, inputs)
            self._captured_layouts = self._layouts()
            layouts = [*(x.layout for x in inputs), *self._captured_layouts]
            layouts += [x.layout for x in self._fixed]
            program = simplify(after("trace", self._program))
            # A callback could look at an array that is half written.
            replaced = {} if has_callbacks(program) else self._replaced
            self.lowered = Lowered(program, layouts, name, replaced)
            self.mesh = self.lowered.mesh

    def _trace(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: tree.Structure,
        inputs: Sequence[Constant],
    ) -> None:
        builder = Builder()
        scope = CompileScope(builder)
        with building(builder), scope.entered():
            given = (builder.input(x.type, like=x.layout) for x in inputs)
            boxes = {
                position: Array(next(given), is_weak(leaf))
                for position, leaf in enumerate(leaves)
                if not is_static(leaf)
            }
            traced = [boxes[p] if p in boxes else unwrapped(x) for p, x in enumerate(leaves)]
            results, self._structure = tree.flatten(function(*structure.unflatten(traced)))
            results = [as_array(x) if isinstance(x, np.ndarray) else x for x in results]
            outputs = [value_of(x) for x in results if isinstance(x, Array)]
        self._results = [_Slot(x.weak) if isinstance(x, Array) else x for x in results]
        is_lone = self._structure.is_leaf() and outputs
        self._lone: _Slot | None = self._results[0] if is_lone else None
        self._captured: Sequence[Any] = scope.captured
        final = [*(box._value for box in boxes.values()), *scope.latest.values()]
        changed = [p for p, value in enumerate(final) if value is not builder.inputs[p]]
        places = [*boxes, *range(len(leaves), len(leaves) + len(self._captured))]
        # A number is never written to, only replaced inside the function.
        changed = [p for p in changed if p >= len(boxes) or not is_weak(leaves[places[p]])]
        self._written = [places[position] for position in changed]
        self._replaced = dict(enumerate(changed, len(outputs)))
        self._program, fixed = builder.finish([*outputs, *(final[p] for p in changed)])
        self._fixed = list(map(concrete, fixed))

    @cached_property
    def _executable(self) -> Executable:
        with untraced(), _uncollected():
            return build(self.lowered)

    @cached_property
    def differentiable(self) -> Callable[[Values], Values] | None:
        """The program as one operation of an eager derivative, if it can be that."""
        with untraced():
            return compiled_call(simplify(self._program, keep_calls=True))

    def _layouts(self) -> list[Any]:
        return [concrete(array._value).layout for array in self._captured]

    def is_stale(self) -> bool:
        """Whether a captured array has changed its layout since tracing."""
        return bool(self._captured) and self._captured_layouts != self._layouts()

    def inputs(self, arguments: Sequence[Constant]) -> list[Constant]:
        captured = [concrete(array._value) for array in self._captured] if self._captured else ()
        return [*arguments, *captured, *self._fixed]

    def __call__(self, leaves: Sequence[Any], arguments: Sequence[Constant]) -> Any:
        targets = self._targets(leaves) if self._written else ()
        if queue := current_queue():
            outputs = self._submit(queue, leaves, self.inputs(arguments))
        elif self.lowered.in_place:
            pairs = zip(self._replaced.values(), targets, strict=True)
            free = [
                p for p, x in pairs if isinstance(x, Array) and is_private(x, p < len(arguments))
            ]
            inputs = self.lowered.with_copies(self.inputs(arguments), free)
            if not set(free).isdisjoint(self.lowered.in_place.values()):
                return self._overwrite(inputs, targets)
            outputs = self._executable(inputs)
        else:
            outputs = self._executable(self.inputs(arguments))
        return self._finish(outputs, targets)

    def _overwrite(self, inputs: Sequence[Constant], targets: Sequence[Any]) -> Any:
        """Run a call that writes into the caller's own memory."""
        executable, scope = self._executable, Overwriting(self.lowered.what)
        with scope:
            try:
                outputs = executable(inputs)
            except BaseException as error:
                cause = f"{self.lowered.what} was ended by {type(error).__name__}"
                for target in targets if scope.has_begun else ():
                    if isinstance(target, Array):
                        target._write(Spoiled(concrete(target._value), cause))
                raise
            return self._finish(outputs, targets)

    def _submit(
        self, queue: Any, leaves: Sequence[Any], inputs: list[Constant]
    ) -> Sequence[Constant]:
        hosts = [not isinstance(leaf, Array) for leaf in leaves if not is_static(leaf)]
        for position in np.flatnonzero(hosts):
            # The caller may write to its NumPy arrays before the call runs.
            inputs[position] = Constant.of(copied(inputs[position].whole()))
        old = {output: inputs[position] for output, position in self._replaced.items()}
        outputs: list[Constant] = queue.submit(self.lowered, self._executable, inputs, old)
        return outputs

    def under_derivative(self, leaves: Sequence[Any]) -> Any:
        assert self.differentiable is not None
        arrays = [*(leaf for leaf in leaves if not is_static(leaf)), *self._captured]
        outputs = self.differentiable([*map(value_of, arrays), *self._fixed])
        return self._finish(outputs, self._targets(leaves))

    def _finish(self, values: Values, targets: Sequence[Any]) -> Any:
        if self._lone and not targets:
            return Array(values[0], self._lone.weak)
        outputs = iter(values)
        results = [Array(next(outputs), x.weak) if type(x) is _Slot else x for x in self._results]
        writes = list(zip(targets, outputs, strict=True))
        try:
            _write_all(writes)
        except KeyboardInterrupt:
            # The caller must see all of a step or none of it.
            _write_all(writes)
            raise
        return self._structure.unflatten(results)

    def _targets(self, leaves: Sequence[Any]) -> list[Any]:
        arrays = [*leaves, *self._captured]
        targets = [arrays[position] for position in self._written]
        written = set(map(id, targets))
        hosts = [x for x in targets if not isinstance(x, Array)]
        if sum(id(array) in written for array in arrays) > len(written) or any(
            other is not x and isinstance(other, np.ndarray) and np.may_share_memory(x, other)
            for x in hosts
            for other in leaves
        ):
            raise TraceError(
                f"{self.lowered.what} writes to an array that it gets twice, as arguments or by "
                "capture; pass a copy() for one of them"
            )
        for position, x in enumerate(targets):
            if isinstance(x, np.generic):
                targets[position] = np.array(x)
            elif not isinstance(x, Array) and not (isinstance(x, np.ndarray) and x.flags.writeable):
                raise TraceError(
                    f"{self.lowered.what} writes to an argument that is a read-only or foreign "
                    f"{type(x).__name__}; pass gm.asarray(x), or write to a copy()"
                )
        return targets
