"""Writing LLVM's text form, which is several times faster than building its objects."""

import hashlib
import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gradmesh.backends.native.target import current_target
from gradmesh.ir import BOOL, FLOAT32, FLOAT64, INDEX, DType, NDArray
from gradmesh.ir.types import HALVES

POINTER: DType = np.dtype("V8")
BYTE: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)

_ONLY_STORED = frozenset([*HALVES, np.dtype(np.complex64), np.dtype(np.complex128)])

# Instructions, among which a nested list is a place that can still be added to.
Lines = list[Any]


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """Halves and complex numbers are only moved, so they are integers of their size."""
    names = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double", POINTER: "ptr"}
    name = names.get(dtype, f"i{8 * dtype.itemsize}")
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _constant_text(number: Any, dtype: DType) -> str:
    if dtype == POINTER:
        return "null"
    if dtype == INDEX:
        return str(int(number))
    scalar = np.asarray(number).astype(dtype)
    if dtype in (FLOAT32, FLOAT64):
        return "0x" + struct.pack(">d", float(scalar)).hex().upper()
    return str(int.from_bytes(scalar.tobytes(), "little"))


def _arithmetic(
    floating: str, signed: str, unsigned: str = ""
) -> Callable[[Register, Register | float], Register]:
    def method(self: Register, other: Register | float) -> Register:
        opcode = {"f": floating, "i": signed}.get(self.dtype.kind, unsigned or signed)
        if not opcode or self.dtype in _ONLY_STORED or self.dtype is POINTER:
            self.require_number(opcode)
        dtype = BOOL if "cmp" in opcode else self.dtype
        return self.code.emit(f"{opcode} {self}, {self.like(other).text}", dtype, self.lanes)

    return method


class Register:
    """A scalar or vector. Operators emit instructions; numbers take the register's type.

    Attributes:
        number: The value of every lane, if that is a constant.
    """

    __slots__ = ("code", "dtype", "lanes", "number", "text")

    def __init__(
        self, code: Function, text: str, dtype: DType, lanes: int = 1, number: Any = None
    ) -> None:
        self.number = number
        self.code = code
        self.text = text
        self.dtype = dtype
        self.lanes = lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the code runs; use select or Function.when")

    def require_number(self, use: str) -> None:
        is_address = self.dtype is POINTER and use not in ("icmp eq", "icmp ne")
        if not use or is_address or self.dtype in _ONLY_STORED:
            raise TypeError(f"a register of {self.dtype} holds bits, and cannot do {use or 'that'}")

    def like(self, other: Register | float) -> Register:
        if isinstance(other, Register):
            return other
        return self.code.constant(other, self.dtype, self.lanes)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv")
    __mod__ = _arithmetic("frem", "srem", "urem")
    __and__ = _arithmetic("", "and")
    __or__ = _arithmetic("", "or")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    equals = _arithmetic("fcmp oeq", "icmp eq")
    differs = _arithmetic("fcmp une", "icmp ne")

    def __rsub__(self, other: float) -> Register:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Register:
        return self.like(other) / self

    def __abs__(self) -> Register:
        return self.intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def __neg__(self) -> Register:
        self.require_number("fneg")
        if self.dtype.kind == "f":
            return self.code.emit(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> Register:
        return self ^ -1

    def any(self) -> Register:
        """Whether any lane is true."""
        return self if self.lanes == 1 else self.code.call("llvm.vector.reduce.or", [self], BOOL)

    def select(self, chosen: Register | float, other: Register | float) -> Register:
        model = chosen if isinstance(chosen, Register) else other
        assert isinstance(model, Register)
        text = f"select {self}, {model.like(chosen)}, {model.like(other)}"
        return self.code.emit(text, model.dtype, model.lanes)

    def cast(self, opcode: str, dtype: DType) -> Register:
        if type_name(dtype) == type_name(self.dtype):
            return Register(self.code, self.text, dtype, self.lanes)
        text = f"{opcode} {self} to {type_name(dtype, self.lanes)}"
        return self.code.emit(text, dtype, self.lanes)

    def intrinsic(self, name: str, *others: Register | float) -> Register:
        self.require_number(name)
        arguments = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}", arguments, self.dtype, self.lanes)

    def shuffle(self, picks: Sequence[int], other: Register | None = None) -> Register:
        if len(picks) == 1:
            return self.lane(picks[0])
        order = self.code.vector(picks, INT32)
        second = f"{self.type} poison" if other is None else other
        return self.code.emit(f"shufflevector {self}, {second}, {order}", self.dtype, len(picks))

    def lane(self, number: int) -> Register:
        if self.lanes == 1:
            return self
        return self.code.emit(f"extractelement {self}, i32 {number}", self.dtype)

    def splat(self, lanes: int) -> Register:
        if lanes == self.lanes:
            return self
        if self.text[0] not in "%@":
            return Register(self.code, f"splat ({self})", self.dtype, lanes, self.number)
        return self.code.join([self], lanes).shuffle([0] * lanes)

    def at(self, offset: Register | int, dtype: DType = BYTE) -> Register:
        """This pointer, moved by `offset` elements."""
        if isinstance(offset, int):
            if not offset:
                return self
            offset = self.code.constant(offset)
        text = f"getelementptr i{8 * dtype.itemsize}, {self}, {offset}"
        return self.code.emit(text, POINTER, max(self.lanes, offset.lanes))

    def load(self, dtype: DType = INDEX, lanes: int = 1, mask: Register | None = None) -> Register:
        """Consecutive elements, or one for each lane of a vector of pointers. Masked ones are 0."""
        if dtype == BOOL:
            return self.load(BYTE, lanes, mask).differs(0)
        code, align = self.code, min(dtype.itemsize, 8)
        if mask is not None and lanes == 1:
            return mask.select(self, Register(code, "@zeros", POINTER)).load(dtype)
        if mask is not None and self.lanes > 1 and not current_target().has("avx512f"):
            # LLVM would branch around each lane's load.
            places = mask.select(self, Register(code, "@zeros", POINTER).splat(lanes))
            return code.join([places.lane(lane).load(dtype) for lane in range(lanes)], lanes)
        if mask is None:
            return code.emit(f"load {type_name(dtype, lanes)}, {self}, align {align}", dtype, lanes)
        arguments = [f"{self.type} align {align} {self.text}", mask, code.constant(0, dtype, lanes)]
        name = "gather" if self.lanes > 1 else "load"
        return code.call(f"llvm.masked.{name}", arguments, dtype, lanes)

    def store(self, value: Register, count: int | None = None) -> None:
        """Write the lanes to consecutive elements; with `count`, only that many of them."""
        value = value.cast("zext", BYTE) if value.dtype == BOOL else value
        code, align = self.code, min(value.dtype.itemsize, 8)
        if count is None or count >= value.lanes:
            code.line(f"store {value}, {self}, align {align}")
        elif value.dtype in (FLOAT32, FLOAT64) and current_target().has("avx512f"):
            # Integers must not come here. LLVM 22 merges a truncation into the masked store, and
            # if one lane of a register is set, stores the element at its old width (llvm#179853).
            mask = code.first_lanes(count, value.lanes)
            code.run("llvm.masked.store", value, f"ptr align {align} {self.text}", mask)
        else:
            start = 0
            while start < count:
                size = 1 << (count - start).bit_length() - 1
                self.at(start, value.dtype).store(value.shuffle(range(start, start + size)))
                start += size


class Variable:
    """A mutable local, which LLVM keeps in a register."""

    def __init__(self, code: Function, dtype: DType, lanes: int = 1) -> None:
        self._code, self.dtype, self.lanes = code, dtype, lanes
        self._slot = code.stack(type_name(dtype, lanes))

    def get(self) -> Register:
        text = f"load {type_name(self.dtype, self.lanes)}, {self._slot}"
        return self._code.emit(text, self.dtype, self.lanes)

    def set(self, value: Register | float) -> None:
        if not isinstance(value, Register):
            value = self._code.constant(value, self.dtype, self.lanes)
        self._code.line(f"store {value}, {self._slot}")


class Function:
    """A function being written. Instructions go to the end of `lines`."""

    def __init__(self, module: Module, *parameters: DType, result: DType | None = None) -> None:
        self.module = module
        self.parameters: list[Register] = []
        self._result = result
        self._entry: Lines = []
        self.lines: Lines = []
        self._body = [self._entry, self.lines]
        self._numbers = itertools.count()
        for dtype in parameters:
            self.parameter(dtype)

    def parameter(self, dtype: DType) -> Register:
        self.parameters.append(Register(self, f"%p{len(self.parameters)}", dtype))
        return self.parameters[-1]

    def line(self, text: str) -> None:
        self.lines.append(text)

    def emit(self, text: str, dtype: DType, lanes: int = 1) -> Register:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return Register(self, name, dtype, lanes)

    def constant(self, number: Any, dtype: DType = INDEX, lanes: int = 1) -> Register:
        return Register(self, _constant_text(number, dtype), dtype, 1, number).splat(lanes)

    def vector(self, numbers: Sequence[Any], dtype: DType) -> Register:
        name = type_name(dtype)
        items = ", ".join([f"{name} {int(number)}" for number in numbers])
        return Register(self, f"<{items}>", dtype, len(numbers))

    def first_lanes(self, count: int, lanes: int) -> Register | None:
        """A mask for the first `count` lanes, unless that is all of them."""
        return self.vector([lane < count for lane in range(lanes)], BOOL) if count < lanes else None

    def join(self, scalars: Sequence[Register], lanes: int) -> Register:
        """A vector that begins with these scalars."""
        if lanes == 1:
            return scalars[0]
        vector = Register(self, "zeroinitializer", scalars[0].dtype, lanes)
        for number, scalar in enumerate(scalars):
            text = f"insertelement {vector}, {scalar}, i32 {number}"
            vector = self.emit(text, scalar.dtype, lanes)
        return vector

    def table(self, values: NDArray) -> Register:
        """The address of a constant array."""
        return Register(self, f"@{self.module.hold(values.tobytes())}", POINTER)

    def stack(self, type: str) -> Register:
        with self.appending(self._entry):
            return self.emit(f"alloca {type}", POINTER)

    def _call_text(self, name: str, arguments: Sequence[Any], result: str) -> str:
        arguments = [self.constant(x) if isinstance(x, int) else x for x in arguments]
        if name[0] != "%" and not name.startswith("llvm."):
            self.module.declare(name, result, [argument.type for argument in arguments])
        return f"call {result} {'@' * (name[0] != '%')}{name}({', '.join(map(str, arguments))})"

    def call(self, name: str, arguments: Sequence[Any], dtype: DType, lanes: int = 1) -> Register:
        return self.emit(self._call_text(name, arguments, type_name(dtype, lanes)), dtype, lanes)

    def run(self, name: str, *arguments: Any) -> None:
        """Call a function that returns nothing."""
        self.line(self._call_text(name, arguments, "void"))

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def enter(self, label: str) -> None:
        """Fall through into a new block."""
        self.line(f"br label %{label}\n{label}:")

    def leave(self, terminator: str) -> None:
        """End the block. What follows is unreachable, until the next label."""
        self.line(f"{terminator}\n{self.label()}:")

    def give(self, value: Register | None = None) -> None:
        self.leave("ret void" if value is None else f"ret {value}")

    def fail_if(self, failed: Register) -> None:
        """Leave a function that returns whether it failed."""
        with self.when(failed, rarely=True):
            self.give(self.constant(True, BOOL))

    def succeed(self) -> None:
        self.give(self.constant(False, BOOL))

    def place(self) -> Lines:
        """A place here, to which instructions can be added later."""
        place: Lines = []
        self.lines.append(place)
        return place

    @contextmanager
    def appending(self, place: Lines) -> Iterator[None]:
        outer, self.lines = self.lines, place
        yield
        self.lines = outer

    @contextmanager
    def when(self, condition: Register, rarely: bool = False) -> Iterator[None]:
        then, end = self.label(), self.label()
        odds = ', !prof !{!"branch_weights", i32 1, i32 100000}' * rarely
        self.line(f"br {condition}, label %{then}, label %{end}{odds}\n{then}:")
        yield
        self.enter(end)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """An endless loop. It yields the terminator that leaves it."""
        head, end = self.label(), self.label()
        self.enter(head)
        yield f"br label %{end}"
        self.line(f"br label %{head}\n{end}:")

    @contextmanager
    def count(self, start: int, stop: Register | int, step: int = 1) -> Iterator[Register]:
        """A counted loop that runs at least once."""
        if isinstance(stop, int) and start + step >= stop:
            yield self.constant(start)
            return
        before, head, latch, end = (self.label() for _ in range(4))
        self.enter(before)
        self.enter(head)
        index = self.emit(f"phi i64 [{start}, %{before}], [%{latch}.next, %{latch}]", INDEX)
        yield index
        self.enter(latch)
        self.line(f"%{latch}.next = add nsw {index}, {step}")
        again = Register(self, f"%{latch}.next", INDEX) < stop
        self.line(f"br {again}, label %{head}, label %{end}\n{end}:")

    def finish(self, exported: str = "") -> str:
        """Add the function to its module, unless an equal one is there, and return its name."""
        self.line("ret void" if self._result is None else "unreachable")
        result = "void" if self._result is None else type_name(self._result)
        parameters = ", ".join(map(str, self.parameters))
        body = "\n".join(_flattened(self._body))
        return self.module.define(exported, result, f"({parameters}) nounwind {{\n{body}\n}}")


def _flattened(lines: Lines) -> Iterator[str]:
    for line in lines:
        if isinstance(line, str):
            yield line
        else:
            yield from _flattened(line)


class Module:
    def __init__(self) -> None:
        self.exports: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._items = {"zeros": "@zeros = internal constant [2 x i64] zeroinitializer"}

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self._items.setdefault(name, f"declare {result} @{name}({', '.join(parameters)})")

    def hold(self, content: bytes) -> str:
        name = f"table{hashlib.sha256(content).hexdigest()[:24]}"
        text = "\\" + content.hex("\\")
        self._items[name] = f'@{name} = internal constant [{len(content)} x i8] c"{text}", align 64'
        return name

    def define(self, exported: str, result: str, text: str) -> str:
        name = self._names.setdefault((exported, text), exported or f"f{len(self._names)}")
        self._items[name] = f"define {'' if exported else 'internal '}{result} @{name}{text}"
        self.exports += [exported] * bool(exported)
        return name

    def __str__(self) -> str:
        return "\n".join(self._items.values())
