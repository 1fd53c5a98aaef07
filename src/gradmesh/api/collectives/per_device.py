"""`per_device`: a function of whole arrays from a function of shards."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gradmesh.api import tree
from gradmesh.api.array import Array, ArrayLike
from gradmesh.api.collectives.communicator import Communicator, Options
from gradmesh.api.collectives.traced_calls import emit
from gradmesh.api.compile.compiled import Compiled
from gradmesh.api.compile.signature import is_static
from gradmesh.api.control.state import State
from gradmesh.api.operands import value_of
from gradmesh.api.scope import Scope, invoke
from gradmesh.api.sharding.defaults import default_layout
from gradmesh.errors import LayoutError, PeerFailure
from gradmesh.ir import ArrayType, Program, Value, Values, trace
from gradmesh.layout import Layout, Mesh, box_shape
from gradmesh.layout.groups import Groups
from gradmesh.primitives.communication.group_collectives import DeviceNumber
from gradmesh.runtime.numpy_collectives import CollectiveCall, mismatch, require_alike
from gradmesh.runtime.threads import run_together
from gradmesh.transforms.sharding.per_device import bind_per_device
from gradmesh.transforms.sharding.propagate import common_mesh
from gradmesh.transforms.sharding.replication_check import varying_dims, verified


def _numbered(keys: Sequence[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


class _Finer(BaseException):
    """Devices that were traced together turn out to differ, so tracing starts again."""

    def __init__(self, classes: list[int]) -> None:
        self.classes = classes


class _Lockstep:
    """The traces of several classes of devices, which take turns between their collectives.

    A collective's result may depend on the shapes that all the others put in.
    """

    def __init__(self, classes: Sequence[int]) -> None:
        self.classes, self.count = classes, max(classes) + 1
        self.turns = [threading.Semaphore(number == 0) for number in range(self.count)]
        self._records: list[list[Any]] = [[] for _ in range(self.count)]
        self._has_failed = False

    def hand_on(self, number: int) -> None:
        self.turns[(number + 1) % self.count].release()

    def await_turn(self, number: int) -> None:
        self.turns[number].acquire()
        if self._has_failed:
            raise PeerFailure("the trace for another shard shape failed")

    def meet(self, number: int, record: Any) -> list[Any]:
        """What each device put in at this step."""
        self._records[number].append(record)
        step = len(self._records[number]) - 1
        self.hand_on(number)
        self.await_turn(number)
        return [self._records[own][step] for own in self.classes]

    def abort(self, error: BaseException, thread: int) -> None:
        self._has_failed = True
        for turn in self.turns:
            turn.release()


class _Devices:
    """The devices that one trace stands for."""

    def __init__(self, mesh: Mesh, lockstep: _Lockstep, number: int) -> None:
        self._mesh, self._lockstep, self._number = mesh, lockstep, number

    def uniform(self, values: Sequence[Any]) -> Any:
        """The entry, among one for each device, that these devices share."""
        classes = self._lockstep.classes
        finer = _numbered(list(zip(classes, values, strict=True)))
        if finer != classes:
            raise _Finer(finer)
        return values[classes.index(self._number)]

    def number(self, find: Any, groups: Groups, static: bool = False) -> Any:
        numbers = tuple(map(find, range(self._mesh.size)))
        if static:
            return self.uniform(numbers)
        return Array(DeviceNumber(numbers, varying_dims(numbers, self._mesh))(), weak=True)

    def agree(self, what: str, type: ArrayType | None) -> list[Any]:
        """The type that each device passes, once all are known to be doing the same."""
        whats, types = zip(*self._lockstep.meet(self._number, (what, type)), strict=True)
        for device, other in enumerate(whats):
            if other != whats[0]:
                raise mismatch((0, whats[0]), (device, other))
        return list(types)

    def perform(self, groups: Groups, call: CollectiveCall, x: ArrayLike, options: Options) -> Any:
        if options.get("key") is not None or not options.get("wait", True):
            raise TypeError(
                "key= and wait=False work only under gm.run; per_device keeps the order"
            )
        if x is None and call.kind != "barrier":
            raise TypeError(f"under per_device, {call.kind} needs an array on every rank, got None")
        value = None if x is None else value_of(x)
        types = self.agree(f"{call} in groups {groups.members}", value.type if value else None)
        for group in groups.members:
            require_alike(call, tuple(types[device] for device in group))
        result = emit(call, groups, value, types, self.uniform, options.get("timeout"))
        return result and Array(result)


def _layouts(given: Any, structure: tree.Structure, mesh: Mesh, what: str) -> list[Layout]:
    return [layout or Layout([], mesh) for layout in tree.spread(given, structure, what)]


class _Mapped:
    def __init__(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> None:
        self._fn, self._inputs, self._outputs = fn, inputs, outputs
        layouts = tree.leaves((inputs, outputs))
        if not layouts or not all(isinstance(layout, Layout) for layout in layouts):
            raise TypeError(f"per_device needs Layouts as inputs= and outputs=, got {layouts}")
        self._mesh = common_mesh(layouts, "per_device")

    def __call__(self, *args: Any) -> Any:
        if isinstance(self._inputs, list | tuple) and len(self._inputs) != len(args):
            raise TypeError(
                f"per_device has {len(self._inputs)} inputs=, got {len(args)} arguments"
            )
        mesh, (leaves, structure) = self._mesh, tree.flatten(args)
        layouts = _layouts(self._inputs, structure, mesh, "inputs=")
        places = [position for position, leaf in enumerate(leaves) if not is_static(leaf)]
        given, inputs = State.of([leaves[p] for p in places]), [layouts[p] for p in places]
        pairs = list(zip(given.values, inputs, strict=True))
        shards = [
            tuple(x.type.with_shape(box_shape(layout.box(x.shape, device))) for x, layout in pairs)
            for device in range(mesh.size)
        ]

        def call(comm: Communicator, values: Values) -> Any:
            arrays = dict(zip(places, given.holding(values).arrays(), strict=True))
            return invoke(
                self._fn,
                comm,
                *structure.unflatten([arrays.get(p, x) for p, x in enumerate(leaves)]),
            )

        classes = _numbered(shards)
        while True:
            try:
                traced, result = self._trace(call, classes, shards)
                break
            except _Finer as finer:
                classes = finer.classes
        outputs = _layouts(self._outputs, result.structure, mesh, "outputs=")
        names = tree.paths(result.structure, "result")

        def complete(programs: list[Program], inputs: list[Layout]) -> list[Program]:
            return verified(programs, classes, inputs, outputs, names)

        values = bind_per_device(traced, classes, given.values, inputs, outputs, complete)
        return result.structure.unflatten(map(Array, values))

    def _trace(
        self, call: Callable[..., Any], classes: list[int], shards: Sequence[Sequence[ArrayType]]
    ) -> tuple[list[tuple[Program, list[Value]]], State]:
        lockstep, results = _Lockstep(classes), []

        def trace_class(number: int) -> tuple[Program, list[Value]]:
            devices = _Devices(self._mesh, lockstep, number)

            def body(*values: Value) -> Values:
                with Scope("a function under per_device").entered(), default_layout(None):
                    result = State.of(call(Communicator(devices, Groups.whole(self._mesh)), values))
                results.append(result)
                devices.agree(f"nothing more, and returned {result.structure}", None)
                return result.values

            lockstep.await_turn(number)
            program, captured = trace(body, shards[classes.index(number)])
            lockstep.hand_on(number)
            if any(equation.op.fixed_layouts() for equation in program.walk()):
                raise LayoutError("under per_device, arrays are shards and take no layout")
            return program, captured

        return run_together(trace_class, lockstep.count, lockstep.abort), results[0]


def per_device(fn: Callable[..., Any], inputs: Any, outputs: Any) -> Compiled:
    """A function of whole arrays from `fn(comm, *shards)`. It compiles and differentiates.

    `fn` is traced once for each distinct set of shard shapes, with `comm.rank` a traced scalar.
    Replicated outputs, and predicates around collectives, must provably be the same on all
    devices, or it raises `LayoutError`.

    Args:
        fn: Takes a `Communicator` and this device's shard of each argument.
        inputs: A layout for each argument, or a tree of them.
        outputs: The layout in which the devices' results make up the whole, or a tree of them.
    """
    mapped = _Mapped(fn, inputs, outputs)

    def whole(*args: Any) -> Any:
        return mapped(*args)

    whole.__name__, whole.__doc__ = getattr(fn, "__name__", "per_device"), fn.__doc__
    return Compiled(whole, (), None)
