"""A function traced for one signature, and calling it."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.array import Array
from gradmesh.api.compile import aliases, growing
from gradmesh.api.compile.asynchronous import current_queue
from gradmesh.api.compile.signature import Static, is_static, unwrapped
from gradmesh.api.operands import as_array, is_weak, value_of
from gradmesh.api.ownership import is_private
from gradmesh.api.scope import CompileScope, concrete, untraced
from gradmesh.api.views.view import View, forget_reads, require_writable
from gradmesh.backends.build import build
from gradmesh.backends.lowered import Executable, Lowered
from gradmesh.errors import OutOfRoom, TraceError
from gradmesh.ir import Builder, Constant, Value, Values, Var, building
from gradmesh.ir.stages import after
from gradmesh.ir.values import Spoiled
from gradmesh.runtime.deadlines import compiling
from gradmesh.runtime.memory import copied
from gradmesh.transforms.autodiff.reverse_calls import compiled_call
from gradmesh.transforms.early_exit import with_early_exit
from gradmesh.transforms.effects import has_callbacks
from gradmesh.transforms.simplify import simplify
lazy from gradmesh.api.python import tracing
lazy from gradmesh.api.python.changes import Changes
lazy from gradmesh.api.python.session import Lessons, Retry, Session
lazy from gradmesh.backends.native.executable import NativeExecutable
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


def _overlap(targets: Sequence[Any], leaves: Sequence[Any], borrowers: Sequence[Any]) -> bool:
    return any(
        other is not x and isinstance(other, np.ndarray) and np.shares_memory(x, other)
        for x in targets
        if isinstance(x, np.ndarray)
        for other in (borrowers if x.base is None else leaves)
    )


def _is_scalar(leaf: Any) -> bool:
    return leaf._is_immutable if isinstance(leaf, Array) else not isinstance(leaf, np.ndarray)


class Specialization:
    """The program takes the arguments, then the captured arrays, then fixed values. It returns
    the results, then the new values of the arrays that the function wrote to.

    The `leaves` of a call are its arguments', followed by the arrays that `check` has found.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: tree.Structure,
        inputs: Sequence[Constant],
        pins_arrays: bool = False,
    ) -> None:
        with compiling(), untraced(), _uncollected(), tracing.deep_recursion():
            lessons = Lessons()
            while True:
                with suppress(Retry):
                    session = tracing.new_session(lessons, pins_arrays)
                    self._trace(session, function, leaves, structure, inputs)
                    break
            self._made_static = lessons.static
            layouts = [x.layout for x in inputs] + self._captured_layouts
            layouts += [x.layout for x in self._fixed]
            program = simplify(after("trace", self._program))
            # A callback could look at an array that is half written.
            # So could a call that runs again.
            replaced = {} if has_callbacks(program) or self.journal else self._replaced
            self.lowered = Lowered(program, layouts, name, replaced)
            self.mesh = self.lowered.mesh
            self._reports_room = self.journal is not None and not self.mesh.is_local
            if self._reports_room:
                self.lowered = Lowered(with_early_exit(program, OutOfRoom), layouts, name, {})
        # Whether a call only runs the program on its arguments, for one new array.
        is_lone = type(self._lone) is aliases.Fresh
        self._is_simple = is_lone and not (self.writes or self._fixed or self.journal)
        # The last one with the same signature, for other values from outside.
        self.previous: Specialization | None = None

    def _trace(
        self,
        session: Session,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        structure: tree.Structure,
        inputs: Sequence[Constant],
    ) -> None:
        builder = Builder()
        builder.shared.room = growing.room.get()
        scope = CompileScope(builder)
        with building(builder), scope.entered(), tracing.observing(scope, session):
            given = (builder.input(x.type, like=x.layout) for x in inputs)
            boxes = {
                position: aliases.stand_in(leaf, next(given))
                for position, leaf in enumerate(leaves)
                if not is_static(leaf)
            }
            traced = [
                tracing.argument(session, p, x, boxes[p])
                if p in boxes
                else tracing.static_argument(
                    session, unwrapped(x), f"leaves[{p}]{'.value' * isinstance(x, Static)}"
                )
                for p, x in enumerate(leaves)
            ]
            session.changes = changes = Changes()
            results, self._structure = tree.flatten(function(*structure.unflatten(traced)))
            results = [as_array(x) if isinstance(x, np.ndarray) else x for x in results]
            for x in results:
                if isinstance(x, Array):
                    # Reading captures it.
                    value_of(x)
            captured = scope.captured
            assert session.outside is not None
            self.guard = session.outside.finished(captured, changes.wanted)
            self.check = self.guard.check
            self.changes = changes if changes.is_needed else None
            self._captured_layouts = [concrete(cell._value).layout for cell in captured]
            if any(
                x._value.shape != own.shape for x, own in zip(boxes.values(), inputs, strict=True)
            ):
                raise TraceError(
                    "a compiled function cannot set the shape of an argument; write "
                    "x = x.reshape(shape)"
                )
            cells = {position: box._cell for position, box in boxes.items()}
            count = len(leaves) + len(captured)
            self._results = aliases.Results(
                results, cells | dict(enumerate(captured, len(leaves))), count
            )
        outputs = self._results.outputs
        self._results.outputs = []
        lone = self._results.leaves[0] if self._structure.is_leaf() else None
        self._lone: Any = lone if isinstance(lone, aliases.Fresh | aliases.Padded) else None
        # Whether each argument with no axes was a scalar, where that mattered.
        self.scalars = {
            p: _is_scalar(leaves[p]) for p, x in boxes.items() if id(x) in scope.asked_if_scalar
        }
        self._output_count = len(outputs)
        final = [*(cell._value for cell in cells.values()), *scope.latest.values()]
        changed = [p for p, value in enumerate(final) if value is not builder.inputs[p]]
        places = [*boxes, *range(len(leaves), len(leaves) + len(captured))]
        # A number is never written to, only replaced inside the function.
        changed = [p for p in changed if p >= len(boxes) or not is_weak(leaves[places[p]])]
        self._written = [places[position] for position in changed]
        self.writes = bool(changed)
        self.only_reads = not changed and self._results.are_fresh and self.changes is None
        self._replaced = dict(enumerate(changed, len(outputs)))
        self._program, fixed = builder.finish([*outputs, *(final[p] for p in changed)])
        self._fixed = list(map(concrete, fixed))
        # Only a program whose loops may run out of room has one.
        self.journal = growing.Journal() if builder.shared.may_run_out else None
        if self.journal:
            self._program = self.journal.kept(self._program)

    @cached_property
    def _executable(self) -> Executable:
        with untraced(), _uncollected(), tracing.deep_recursion():
            return build(self.lowered)

    @cached_property
    def differentiable(self) -> Callable[[Values], Values] | None:
        """The program as one operation of an eager derivative, if it can be that."""
        with untraced():
            return compiled_call(simplify(self._program, keep_calls=True))

    def can_differentiate(self, leaves: Sequence[Any]) -> bool:
        """A number that has become static would lose its derivative."""
        numbers = (leaves[position] for position in self._made_static)
        is_varied = any(isinstance(x, Array) and isinstance(x._value, Var) for x in numbers)
        return not is_varied and self.differentiable is not None

    def other_scalars(self, leaves: Sequence[Any]) -> tuple[bool, ...]:
        """Nothing if the same arguments are scalars as when it was traced; else, which are."""
        if all(_is_scalar(leaves[p]) == was for p, was in self.scalars.items()):
            return ()
        return tuple(map(_is_scalar, leaves))

    def overlapping(self, leaves: Sequence[Any]) -> list[Any]:
        return aliases.overlapping(leaves, self._written)

    def inputs(self, arguments: Sequence[Constant]) -> list[Constant]:
        return [*arguments, *self._fixed]

    def __call__(self, leaves: Sequence[Any], arguments: list[Constant]) -> Any:
        if self._is_simple and not current_queue():
            return self._lone.array(self._executable(arguments)[0])
        targets = self._targets(leaves) if self._written else ()
        if queue := current_queue():
            outputs = self._submit(queue, leaves, self.inputs(arguments))
        elif self.lowered.in_place:
            pairs = zip(self._replaced.values(), targets, strict=True)
            free = [p for p, x in pairs if self._may_overwrite(x, leaves)]
            inputs = self.lowered.with_copies(self.inputs(arguments), free)
            if not set(free).isdisjoint(self.lowered.in_place.values()):
                arguments.clear()
                return self._overwrite(inputs, targets, leaves)
            outputs = self._executable(inputs)
            inputs.clear()
        else:
            outputs = self._executable(self.inputs(arguments))
        if self._reports_room:
            *outputs, ran_out = outputs
            if ran_out.whole():
                raise OutOfRoom
        # A view's value holds its cell's memory, which could then not be written in place.
        arguments.clear()
        return self._finish(outputs, targets, leaves)

    def _may_overwrite(self, x: Any, leaves: Sequence[Any]) -> bool:
        if isinstance(x, Array):
            return is_private(x, holders=1)
        # Nothing could mark a NumPy array as half written, so a call that may fail, or need to be
        # stopped, gets a copy.
        executable = self._executable
        is_safe = isinstance(executable, NativeExecutable) and executable.is_sure_to_end_soon
        return is_safe and x.flags.carray and sum(leaf is x for leaf in leaves) == 1

    def _overwrite(
        self, inputs: list[Constant], targets: Sequence[Any], leaves: Sequence[Any]
    ) -> Any:
        """Run a call that writes into the caller's own memory."""
        executable = self._executable
        is_brief = isinstance(executable, NativeExecutable) and executable.is_sure_to_end_soon
        scope = Overwriting(self.lowered.what, can_stop=not is_brief)
        with scope:
            try:
                outputs = executable(inputs)
            except BaseException as error:
                cause = f"{self.lowered.what} was ended by {type(error).__name__}"
                for target in targets if scope.has_begun else ():
                    if isinstance(target, Array) and type(target._value) is not View:
                        target._write(Spoiled(concrete(target._value), cause))
                raise
            inputs.clear()
            return self._finish(outputs, targets, leaves)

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
        arrays = [leaf for leaf in leaves if not is_static(leaf)]
        outputs = self.differentiable([*map(value_of, arrays), *self._fixed])
        return self._finish(outputs, self._targets(leaves), leaves)

    def _finish(self, values: Values, targets: Sequence[Any], leaves: Sequence[Any]) -> Any:
        if self._lone and not targets:
            return aliases.made(self._lone, iter(values))
        writes = list(zip(targets, values[self._output_count :], strict=True))
        try:
            _write_all(writes)
        except KeyboardInterrupt:
            # The caller must see all of a step or none of it.
            _write_all(writes)
            raise
        given = () if self._results.are_fresh else leaves
        return self._structure.unflatten(self._results.rebuilt(iter(values), given, self._written))

    def _targets(self, leaves: Sequence[Any]) -> list[Any]:
        targets = [leaves[position] for position in self._written]
        # Two NumPy arrays that own their memory share none.
        borrowers = [x for x in leaves if isinstance(x, np.ndarray) and x.base is not None]
        if borrowers and _overlap(targets, leaves, borrowers):
            raise TraceError(
                f"{self.lowered.what} writes to a NumPy array that overlaps another that it uses; "
                "pass views of one gm.asarray(x), or a copy() for one of them"
            )
        for position, x in enumerate(targets):
            if isinstance(x, Array):
                forget_reads(x)
                if type(x._value) is View:
                    require_writable(x._value)
            elif isinstance(x, np.generic):
                targets[position] = np.array(x)
            elif not (isinstance(x, np.ndarray) and x.flags.writeable):
                raise TraceError(
                    f"{self.lowered.what} writes to an argument that is a read-only or foreign "
                    f"{type(x).__name__}; pass gm.asarray(x), or write to a copy()"
                )
        return targets
