"""Which names a piece of Python binds and reads, where it may jump, and which are live."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

type Names = frozenset[str]
NONE: Names = frozenset()
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
JUMPS = (ast.Break, ast.Continue, ast.Return)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that run in one frame. Nested functions and classes are not entered."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)


def name_bound_by(node: ast.AST) -> str | None:
    """The name that a definition, import, handler or pattern binds."""
    if isinstance(node, ast.alias):
        return (node.asname or node.name).partition(".")[0]
    if isinstance(node, ast.MatchMapping):
        return node.rest
    name = getattr(node, "name", None)
    return name if isinstance(name, str) else None


def bound(nodes: Iterable[ast.AST]) -> Names:
    found = (
        node.id if isinstance(node, ast.Name) else name_bound_by(node)
        for node in own_nodes(nodes)
        if not isinstance(getattr(node, "ctx", None), ast.Load)
    )
    return frozenset(filter(None, found))


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    starred = filter(None, [arguments.vararg, arguments.kwarg])
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *starred]


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> Names:
    return frozenset(x for node in own_nodes(nodes) if isinstance(node, kind) for x in node.names)


def read(nodes: Iterable[ast.AST | None]) -> Names:
    found: set[str] = set()
    for node in (inner for outer in filter(None, nodes) for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return frozenset(found)


def captured(body: Sequence[ast.AST]) -> Names:
    """The names that code may read at some later time, from closures."""
    nodes, found = list(own_nodes(body)), set[str]()
    # A generator that is passed to a call is nearly always used up there.
    arguments = {x for node in nodes if isinstance(node, ast.Call) for x in node.args}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            inner = node.body if isinstance(node.body, list) else [node.body]
            own = bound(inner) - declared(inner, ast.Nonlocal)
            found |= read([node]) - own - {x.arg for x in parameters(node.args)}
            found |= read([*node.args.defaults, *node.args.kw_defaults])
        elif isinstance(node, ast.ClassDef | ast.GeneratorExp) and node not in arguments:
            found |= read([node])
    return frozenset(found)


def may_jump(node: ast.AST, kinds: tuple[type[ast.stmt], ...] = JUMPS) -> bool:
    """Whether a statement may end by a jump to somewhere outside it."""
    if isinstance(node, kinds):
        return True
    if isinstance(node, ast.For | ast.While):
        returns = any(may_jump(own, (ast.Return,)) for own in node.body)
        return returns or any(may_jump(own, kinds) for own in node.orelse)
    return not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.expr)) and any(
        may_jump(child, kinds) for child in ast.iter_child_nodes(node)
    )


def always_jumps(block: Sequence[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_jumps(last.body) and always_jumps(last.orelse)
    return isinstance(last, JUMPS)


class Live(NamedTuple):
    """The names that may be read after a block, for each way in which it can end."""

    next: Names
    after_continue: Names
    after_break: Names
    # These count on every path, a return included.
    always: Names

    def before(self, block: Sequence[ast.stmt]) -> Live:
        live = self
        for statement in reversed(block):
            live = live._replace(next=live._before(statement))
        return live

    def inside(self, loop: ast.For | ast.While) -> Live:
        """What is live at the end of a loop's body."""
        outer = self.before(loop.orelse).next
        if isinstance(loop, ast.While):
            outer |= read([loop.test])
        entry = Live(outer, outer, self.next, self.always).before(loop.body).next
        if isinstance(loop, ast.For):
            entry = entry - bound([loop.target]) | read([loop.target])
        return Live(outer | entry, outer | entry, self.next, self.always)

    def _before(self, statement: ast.stmt) -> Names:
        match statement:
            case ast.Break():
                return self.after_break
            case ast.Continue():
                return self.after_continue
            case ast.Return():
                return read([statement])
            case ast.If(test, body, orelse):
                return read([test]) | self.before(body).next | self.before(orelse).next
            case ast.While():
                return self.inside(statement).next
            case ast.For():
                return self.inside(statement).next | read([statement.iter])
            case ast.Assign(targets):
                names = [x for x in own_nodes(targets) if isinstance(x, ast.Name)]
                return self.next - bound(names) | read([statement])
        jumps = self.after_break | self.after_continue if may_jump(statement) else NONE
        return self.next | jumps | read([statement])
