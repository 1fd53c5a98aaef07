"""Rewriting expressions, so that tracing sees each name, attribute, item, operator and call.

    f(a.w[i] + 1)   ->   callee(local(f))(binary("add", item(attribute(local(a), "w"), i), 1))

Each of these is an attribute of the module `hooks`, which the code reaches as a free variable.
"""

import ast
from dataclasses import dataclass
from typing import Any

from gradmesh.api.python import names
from gradmesh.api.python.names import NONE, Names

# No identifier has a dot, so no program can see or shadow these.
HOOKS = ".hooks"
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul", ast.Div: "truediv",
    ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift",
    ast.RShift: "rshift", ast.BitOr: "or", ast.BitXor: "xor", ast.BitAnd: "and",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
}  # fmt: skip
# These look at the frame that calls them.
FRAME_READERS = frozenset(["eval", "exec", "locals", "globals", "breakpoint"])
_FOLDS = frozenset(["sum", "min", "max", "any", "all", "list"])


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def hook(name: str, *arguments: Any) -> ast.Call:
    """A call of a hook. Arguments that are not nodes are constants."""
    nodes = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Attribute(load(HOOKS), name, ast.Load()), nodes, [])


def taking(*parameters: str) -> ast.arguments:
    return ast.arguments(args=list(map(ast.arg, parameters)))


def later(body: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(taking(*parameters), body)


def cells_of(own: Names) -> ast.Lambda:
    """A function whose closure holds these variables."""
    return later(ast.Tuple(list(map(load, sorted(own))), ast.Load()))


def operator_name(op: ast.AST) -> str:
    return _OPERATORS[type(op)]


def depth_of(target: ast.expr) -> int:
    """How many levels of a value an assignment unpacks."""
    if isinstance(target, ast.Tuple | ast.List):
        return 1 + max(map(depth_of, target.elts), default=0)
    return depth_of(target.value) if isinstance(target, ast.Starred) else 0


def _can_wait(*nodes: ast.AST) -> bool:
    """Whether expressions mean the same inside a lambda."""
    return not any(
        isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
        or (isinstance(node, ast.Name) and node.id in FRAME_READERS)
        for node in names.own_nodes(nodes)
    )


def _is_loop(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """Whether a comprehension means the same with a function for each of its bodies."""
    # Its closures share one variable for all of its trips.
    has_closures = isinstance(node.elt, ast.Lambda | ast.GeneratorExp) or any(
        isinstance(own, ast.Lambda) for own in ast.walk(node.elt)
    )
    return _can_wait(node) and not has_closures and not isinstance(node.elt, ast.Starred)


@dataclass
class Frame:
    """The names of one function or comprehension."""

    own: Names
    globals: Names = NONE
    nonlocals: Names = NONE
    first: str | None = None


class Expressions(ast.NodeTransformer):
    def __init__(self, free: Names) -> None:
        self.free = free
        self.frames: list[Frame] = []

    def visit(self, node: Any) -> Any:
        found = super().visit(node)
        return ast.copy_location(found, node) if isinstance(found, ast.AST) else found

    def _kind(self, name: str) -> str:
        for frame in reversed(self.frames):
            if name in frame.globals:
                return "global"
            if name in frame.own:
                return "local"
        return "free" if name in self.free else "global"

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name, kind = node.id, self._kind(node.id)
        if isinstance(node.ctx, ast.Load):
            if kind == "free":
                return hook("free", node, later(load(name)))
            return hook("local", node) if kind == "local" else hook("global_", node, name)
        if name in self.frames[-1].own:
            return node
        holder = hook("globals_") if kind == "global" else hook("cells", later(load(name)))
        return ast.Subscript(holder, ast.Constant(name), node.ctx)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return hook("attribute", self.visit(node.value), node.attr)
        holder = hook("Attributes", self.visit(node.value))
        return ast.Subscript(holder, ast.Constant(node.attr), node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        value, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return hook("item", value, key)
        return ast.Subscript(hook("Items", value), key, node.ctx)

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        return hook("slice_", *(x and self.visit(x) for x in (node.lower, node.upper, node.step)))

    def visit_Starred(self, node: ast.Starred) -> ast.expr:
        value = self.visit(node.value)
        return ast.Starred(hook("each", value) if type(node.ctx) is ast.Load else value, node.ctx)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return hook("binary", operator_name(node.op), self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return hook("not_", self.test(node.operand))
        if isinstance(node.operand, ast.Constant):
            return node
        return hook("unary", operator_name(node.op), self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        waits = _can_wait(*node.comparators[1:])
        left, right, *rest = map(self.visit, [node.left, *node.comparators])
        if not waits:
            return ast.Compare(left, node.ops, [right, *rest])
        return hook("compare", tuple(map(operator_name, node.ops)), left, right, *map(later, rest))

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth counts, as a bool that may be traced."""
        if isinstance(node, ast.BoolOp) and _can_wait(*node.values[1:]):
            return ast.copy_location(self._logic(node, list(map(self.test, node.values))), node)
        return ast.copy_location(hook("truth", self.visit(node)), node)

    def decided(self, node: ast.expr) -> ast.expr:
        """The same for Python's own statements, which need its value."""
        return ast.copy_location(hook("decided", self.test(node)), node)

    def _logic(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        found = operands[-1]
        for operand in operands[-2::-1]:
            found = hook("and_" if isinstance(node.op, ast.And) else "or_", operand, later(found))
        return found

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        if _can_wait(*node.values[1:]):
            return self._logic(node, list(map(self.visit, node.values)))
        return ast.BoolOp(node.op, [hook("opened", self.visit(x)) for x in node.values])

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        waits = _can_wait(node.body, node.orelse)
        body, orelse = self.visit(node.body), self.visit(node.orelse)
        if waits:
            return hook("choose", self.test(node.test), later(body), later(orelse))
        return ast.IfExp(self.decided(node.test), body, orelse)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        return ast.NamedExpr(node.target, self.visit(node.value))

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        return ast.YieldFrom(hook("opened", self.visit(node.value)))

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts = [
            hook(
                "field",
                self.visit(x.value),
                x.conversion,
                x.format_spec and self.visit(x.format_spec),
            )
            if isinstance(x, ast.FormattedValue)
            else x
            for x in node.values
        ]
        return hook("joined", *parts)

    def visit_TemplateStr(self, node: ast.TemplateStr) -> ast.expr:
        return node

    def _born(self, node: ast.expr) -> ast.expr:
        self.generic_visit(node)
        return hook("born", node) if type(getattr(node, "ctx", ast.Load())) is ast.Load else node

    visit_List = visit_Set = _born

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        pairs = list(zip(node.keys, map(self.visit, node.values), strict=True))
        keys = [key and hook("as_key", self.visit(key)) for key in node.keys]
        return hook("born", ast.Dict(keys, [x if key else hook("opened", x) for key, x in pairs]))

    def _comprehension(self, node: Any) -> ast.expr:
        first = self.visit(node.generators[0].iter)
        self.frames.append(Frame(names.bound(own.target for own in node.generators)))
        for number, own in enumerate(node.generators):
            own.iter = hook("each", self.visit(own.iter) if number else first, depth_of(own.target))
            own.target, own.ifs = self.visit(own.target), list(map(self.decided, own.ifs))
        for field in ("elt", "key", "value"):
            if getattr(node, field, None) is not None:
                setattr(node, field, self.visit(getattr(node, field)))
        if isinstance(node, ast.DictComp) and node.value is not None:
            node.key = hook("as_key", node.key)
        self.frames.pop()
        return hook("born", node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        return (
            hook("listed", self._feed(node, "over"))
            if _is_loop(node)
            else self._comprehension(node)
        )

    visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension

    def visit_Lambda(self, node: ast.Lambda) -> ast.expr:
        self.defaults(node.args)
        own = names.bound([node.body]) | {x.arg for x in names.parameters(node.args)}
        self.frames.append(Frame(own))
        node.body = self.visit(node.body)
        self.frames.pop()
        return node

    def defaults(self, arguments: ast.arguments) -> None:
        arguments.defaults = list(map(self.visit, arguments.defaults))
        arguments.kw_defaults = [x and self.visit(x) for x in arguments.kw_defaults]

    def visit_Call(self, node: ast.Call, in_header: bool = False) -> ast.expr:
        name = node.func.id if isinstance(node.func, ast.Name) else ""
        is_builtin = self._kind(name) == "global"
        first = next((frame.first for frame in self.frames[::-1] if frame.first), None)
        if is_builtin and name == "super" and not node.args and first:
            return ast.Call(node.func, [load("__class__"), load(first)], [])
        if is_builtin and name == "globals":
            return hook("namespace", node)
        if is_builtin and name in _FOLDS and (folded := self._fold(node)):
            return folded
        lone = node.args[0] if len(node.args) == 1 else None
        if name == "zip" and isinstance(lone, ast.Starred) and not node.keywords:
            return hook("unzipped", self.visit(node.func), self.visit(lone.value))
        takes_all = is_builtin and name in ("min", "max", "sorted")
        if takes_all and isinstance(lone, ast.GeneratorExp):
            node.args = [ast.copy_location(ast.ListComp(lone.elt, lone.generators), lone)]
        arguments = list(map(self.header if in_header else self.visit, node.args))
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            keyword.value = value if keyword.arg else hook("opened", value)
        if not is_builtin or name not in FRAME_READERS:
            node.func = hook("header_callee" if in_header else "callee", self.visit(node.func))
        return ast.Call(node.func, arguments, node.keywords)

    def _taking_item(self, loop: ast.comprehension, body: ast.expr) -> ast.Lambda:
        """A function that assigns its argument to a comprehension's target, and gives `body`."""
        item = ast.Tuple([hook("opened", load(".item"), depth_of(loop.target))], ast.Load())
        once = ast.ListComp(body, [ast.comprehension(self.visit(loop.target), item, [], 0)])
        return later(ast.Subscript(once, ast.Constant(0), ast.Load()), ".item")

    def header(self, node: ast.expr) -> Any:
        """What a `for` iterates over, where `zip` and its like need not make iterators."""
        if isinstance(node, ast.Call):
            return ast.copy_location(self.visit_Call(node, in_header=True), node)
        return self.visit(node)

    def _fold(self, node: ast.Call) -> ast.expr | None:
        """`sum(f(x) for x in xs if c)` as the loops and branches that it stands for."""
        generator = node.args[0] if len(node.args) == 1 and not node.keywords else None
        if not isinstance(generator, ast.GeneratorExp | ast.ListComp) or not _can_wait(generator):
            return None
        # Unlike a generator, a list is made to its end.
        stops_early = getattr(node.func, "id", "") in ("any", "all")
        if isinstance(generator.elt, ast.Starred) or (
            stops_early and type(generator) is ast.ListComp
        ):
            return None
        if getattr(node.func, "id", "") == "list" and not _is_loop(generator):
            return None
        loop = "over" if getattr(node.func, "id", "") == "list" else "for_"
        return hook("fold", self.visit(node.func), self._feed(generator, loop))

    def _feed(self, generator: ast.ListComp | ast.GeneratorExp, loop: str) -> ast.expr:
        """A function that runs a comprehension's loops, and calls its argument with each item."""
        first = self.header(generator.generators[0].iter)
        self.frames.append(Frame(names.bound(own.target for own in generator.generators)))
        body: ast.expr = ast.Call(load(".add"), [self.visit(generator.elt)], [])
        for number, own in reversed(list(enumerate(generator.generators))):
            for test in reversed(own.ifs):
                body = hook("if_", self.test(test), later(body), None)
            trip = self._taking_item(own, body)
            body = hook(loop, self.header(own.iter) if number else first, trip, None)
        self.frames.pop()
        return later(body, ".add")
