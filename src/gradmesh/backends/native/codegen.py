"""From a planned program to machine code, and the little else that is needed to run it."""

import json
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

from gradmesh.backends.lowered import Lowered
from gradmesh.backends.native import disk_cache, routines  # noqa: F401
from gradmesh.backends.native.emit.driver import Driver
from gradmesh.backends.native.emit.polling import most_work
from gradmesh.backends.native.ir.expressions import Buffer
from gradmesh.backends.native.ir.printing import format_block
from gradmesh.backends.native.ir.statements import Block
from gradmesh.backends.native.ir.tensors import View
from gradmesh.backends.native.ir.verify import verify_block
from gradmesh.backends.native.llvm import jit
from gradmesh.backends.native.llvm.writer import Module
from gradmesh.backends.native.lower.barriers import FLAG_BYTES, slot_offsets
from gradmesh.backends.native.lower.equations import lower_device
from gradmesh.backends.native.lower.storage_order import Reordering, proposed_storage
from gradmesh.backends.native.schedule import divide_among_cores
from gradmesh.backends.native.schedule.estimates import is_faster
from gradmesh.backends.shard_memory import Storage
from gradmesh.ir import ArrayType, Equation, Program
from gradmesh.ir.stages import is_checking, show, shown_stages
from gradmesh.layout import NO_MESH, Box, box_shape
from gradmesh.layout.job import core_count
from gradmesh.primitives.arrays import scalar
from gradmesh.primitives.communication.messages import Share
from gradmesh.transforms.collectives.devices_per_thread import multiplex, teams
from gradmesh.transforms.collectives.to_messages import share_memory
from gradmesh.transforms.sharding.divide_replicas import narrowed


class Thread(NamedTuple):
    """What one thread's code needs. Operations are positions in `ThreadPrograms.equations`.

    Attributes:
        program: The number of its program, which other threads may run too.
        calls: For each call into Python, its operation, one from its source line, and each array's
            shape, dtype and strides.
        tapes: For each tape, the operation that opens it and whether it may go to disk.
        timed: For each statement that is timed, its kind and its source line.
        most_work: A bound on its instructions.
    """

    program: int
    arena_bytes: int
    calls: list[tuple[int, int, list[tuple[list[int], str, list[int]]]]]
    tapes: list[tuple[int, bool]]
    timed: list[tuple[str, str]]
    most_work: int


class Image(NamedTuple):
    """`team` is the number of threads among which a lone device divides its kernels, if any.

    `common_bytes` are those of the pools and of the unread results of devices that share code.
    """

    threads: list[Thread]
    mailbox_bytes: int
    team: int
    talks: bool
    common_bytes: Sequence[int]
    code: bytes

    def encode(self) -> bytes:
        return json.dumps(self[:-1]).encode() + b"\n" + self.code

    @staticmethod
    def decode(stored: bytes) -> Image:
        header, code = stored.split(b"\n", 1)
        threads, *numbers = json.loads(header)
        return Image._make([[Thread(*thread) for thread in threads], *numbers, code])


class ThreadPrograms:
    """A program as this process's threads run it.

    A call passes one tuple of arrays: the blocks of the inputs, then those of the new outputs,
    and then, if it overwrites any input, the word that holds its `Phase`.
    """

    def __init__(self, lowered: Lowered) -> None:
        self.lowered, mesh = lowered, lowered.mesh
        self.inputs = list(map(Storage, lowered.program.input_types, lowered.input_layouts))
        self.outputs = list(map(Storage, lowered.program.output_types, lowered.output_layouts))
        self.cores = core_count()
        count = len(mesh.local_device_ids)
        self.teams = teams(count, count if mesh.devices else self.cores)
        new = [x for position, x in enumerate(self.outputs) if position not in lowered.in_place]
        *starts, self.block_count = accumulate(
            (len(x.shapes) for x in self.inputs + new), initial=0
        )
        self.first_block = dict(zip(self.inputs + new, starts, strict=True))

    @cached_property
    def programs(self) -> list[Program]:
        programs = share_memory(self.lowered.device_programs, self.lowered.mesh.local_device_ids)
        parts = [[x.written_part(device) for x in self.outputs] for device in range(len(programs))]
        return multiplex(list(map(narrowed, programs, parts)), len(self.teams))

    @cached_property
    def equations(self) -> list[list[Equation]]:
        # A tape of complex numbers is added to by NumPy, with no equation of its own.
        return [[*program.walk(), Equation(scalar.add, (), (), "")] for program in self.programs]

    def image(self) -> Image:
        lowered = self.lowered
        # The key does not cover the rules of a primitive from another package.
        if shown_stages() or not all(
            type(e.op).__module__.startswith("gradmesh.") for e in lowered.program.walk()
        ):
            return self.generate()
        key = f"{lowered.fingerprint} {lowered.mesh.local_device_ids} {self.cores} {is_checking()}"
        return Image.decode(disk_cache.cached(key, lambda: self.generate().encode()))

    def generate(self, timed: bool = False) -> Image:
        module, helpers = Module(), dict[Any, str]()
        threads, team, optimised = [], 0, []
        for number in range(len(self.programs)):
            external: dict[Buffer, tuple[int, int]] = {}
            block = self.lower(number, external)
            is_alone = self.lowered.mesh == NO_MESH
            divide_among_cores.plan(block, self.cores if is_alone else 1, is_alone)
            team = divide_among_cores.team_size(block)
            show("statements", partial(format_block, block))
            if is_checking():
                verify_block(block)
            driver = Driver(module, f"thread{number}", block, external, helpers, timed)
            optimised += driver.optimised
            threads.append(_describe(number, block, driver, self.equations[number]))
        show("llvm", module.__str__)
        ends = [slot_offsets(e.op)[-1] for e in self.programs[0].walk() if isinstance(e.op, Share)]
        mailbox_bytes = -(-max(ends, default=FLAG_BYTES) // 128) * 128
        code = jit.assemble(str(module), optimised)
        threads = [threads[number] for number in self.program_numbers()]
        return Image(threads, mailbox_bytes, team, self.lowered.talks, self.common_bytes(), code)

    def program_numbers(self) -> Sequence[int]:
        """The program of each thread."""
        return range(len(self.teams))

    def common_bytes(self) -> tuple[int, int]:
        return 0, 0

    def lower(self, number: int, external: dict[Buffer, tuple[int, int]]) -> Block:
        """A program's statements. `external` gets the block and offset of each of its arrays."""
        views, is_alone = self._views(self.teams[number], external), self.lowered.mesh == NO_MESH
        program = self.programs[number]
        block = lower_device(program, *views, is_alone)
        # Threads read each other's arrays, and so keep to the orders that shapes alone decide.
        if is_alone and (storage := proposed_storage(program)) != Reordering():
            other = lower_device(program, *views, is_alone, storage)
            if is_faster(other, block):
                return other
        return block

    def _views(
        self, devices: Sequence[int], external: dict[Buffer, tuple[int, int]]
    ) -> tuple[list[View], list[View], Buffer]:
        in_place = self.lowered.in_place

        def view(storage: Storage, device: int, part: Box | None = None) -> View:
            block, offset, strides = storage.locate(device, part)
            dtype, buffer = storage.type.dtype, Buffer()
            external[buffer] = self.first_block[storage] + block, offset * dtype.itemsize
            return View(ArrayType(box_shape(part or storage.shard(device)), dtype), buffer, strides)

        inputs: list[View] = []
        outputs: list[View] = []
        for device in devices:
            own = [view(storage, device) for storage in self.inputs]
            inputs += own
            for position, storage in enumerate(self.outputs):
                if (part := storage.written_part(device)) is not None:
                    is_new = position not in in_place
                    outputs.append(
                        view(storage, device, part) if is_new else own[in_place[position]]
                    )
        external[phase := Buffer()] = self.block_count, 0
        return inputs, outputs, phase


def _describe(program: int, block: Block, driver: Driver, equations: Sequence[Equation]) -> Thread:
    positions = {id(equation.op): position for position, equation in enumerate(equations)}
    lines = {equation.source: position for position, equation in enumerate(equations)}
    calls = [
        (
            positions[id(call.op)],
            lines[call.source],
            [
                (list(x.shape), x.dtype.name, list(x.strides))
                for x in (*call.operands, *call.results)
            ],
        )
        for call in driver.host_calls
    ]
    tapes = [(positions[id(tape.op)], tape.spills) for tape in driver.tapes]
    return Thread(program, driver.arena.nbytes, calls, tapes, driver.timed, most_work(block))
