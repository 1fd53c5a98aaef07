"""Statements as text. Buffers are `b0`, `b1` and so on, symbols `n2`, and axes `i0`, `i1`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from gradmesh.backends.native.ir.expressions import (
    Affine,
    Axis,
    Buffer,
    Moved,
    Node,
    Symbol,
    reachable,
)
from gradmesh.backends.native.ir.statements import Block, Kernel, Let, Parallel, Statement
from gradmesh.backends.native.ir.tensors import View
from gradmesh.ir import Primitive

_UNSHOWN = (
    "reads",
    "writes",
    "source",
    "body",
    "failure",
    "facts",
    "block",
    "find_totals",
    "as_kernel",
    "branches",
    "parts",
    "blocking",
)


def format_block(block: Block) -> str:
    return "\n".join(_Printer().block(block.statements, ""))


class _Printer:
    def __init__(self) -> None:
        self._buffers: dict[Buffer, str] = {}

    def block(self, statements: Any, indent: str) -> Iterator[str]:
        for statement in statements:
            if isinstance(statement, Kernel):
                yield from (indent + line for line in self._kernel(statement))
            else:
                yield indent + self._heading(statement)
            if isinstance(statement, Parallel):
                yield from self.block(statement.parts, indent + "  ")
            for number, block in enumerate(statement.blocks):
                yield from [f"{indent}case {number}"] * (len(statement.blocks) > 1)
                yield from self.block(block.statements, indent + "  ")

    def _heading(self, statement: Statement) -> str:
        if isinstance(statement, Let):
            return f"{self._text(statement.symbol)} = {self._text(statement.symbol.definition)}"
        fields = {x.name: getattr(statement, x.name) for x in dataclasses.fields(statement)}
        shown = [f"{k}={self._text(v)}" for k, v in fields.items() if v and k not in _UNSHOWN]
        return f"{type(statement).__name__}({', '.join(shown)})"

    def _kernel(self, kernel: Kernel) -> Iterator[str]:
        loops = [f"i{x.axis.number} < {x.length} by {x.lanes}" for x in kernel.loops]
        loops += [f"{self._text(bound)} >= 0" for bound in kernel.domain]
        loops += [f"{self._text(kernel.ordered)} in order"] if kernel.ordered else []
        yield f"Kernel({', '.join(loops)})"
        stores = [store for store in kernel.stores if store.buffer not in kernel.unstored]
        names: dict[Node, str] = {}
        for node in reachable(x for store in stores for x in (store.value, *store.dynamic)):
            operands = [names[x] for x in node.operands]
            operands += [f"{a} <= {self._text(x)} < {b}" for x, a, b in node.guards]
            if node.op == "load":
                names[node] = self._element(node.detail, node.position, operands)
            elif node.op in ("constant", "index"):
                names[node] = self._text(node.position if node.op == "index" else node.detail)
            else:
                names[node] = f"e{len(names)}"
                yield f"  {names[node]}: {node.dtype} = {node.op}({', '.join(operands)})"
        for store in stores:
            place = self._element(store.buffer, store.position, [names[x] for x in store.dynamic])
            yield f"  {place} {store.reduction}= {names[store.value]}"

    def _element(self, buffer: Buffer, position: Affine, more: list[str]) -> str:
        return f"{self._text(buffer)}[{', '.join([self._text(position), *more])}]"

    def _text(self, x: Any) -> str:
        match x:
            case Symbol():
                return self._buffers.setdefault(x, f"n{len(self._buffers)}")
            case Moved():
                return f"({self._text(x.base)} + {self._text(x.distance)})"
            case Node() if x.op in ("constant", "index", "load"):
                plain = self._text(x.detail if x.op == "constant" else x.position)
                return f"{self._text(x.detail)}[{plain}]" if x.op == "load" else plain
            case Node():
                tests = [f"{a} <= {self._text(position)} < {b}" for position, a, b in x.guards]
                return x.op + self._text([*x.operands, *tests])
            case Buffer():
                return self._buffers.setdefault(x, f"b{len(self._buffers)}")
            case View():
                return f"{self._text(x.buffer)}{f'+{x.offset}' * bool(x.offset)}: {x.type}"
            case Axis():
                return f"i{x.number}"
            case Affine():
                terms = [f"{step}*" * (step != 1) + self._text(own) for own, step in x.steps]
                return " + ".join([*terms, *[str(x.constant)] * bool(x.constant or not terms)])
            case Primitive():
                return x.name
            case dict():
                return self._text(list(x.items()))
            case list() | tuple():
                return f"({', '.join(map(self._text, x))})"
        return str(x)
