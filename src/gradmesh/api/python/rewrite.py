"""Rewriting a function, so that its branches and loops can be traced.

    while err > tol:              def test(): return truth(err > tol)
        if bad(x): break    ->    def body():
        x = step(x)                   def otherwise(): nonlocal x; x = step(x)
                                      return if_(truth(bad(x)), lambda: BREAK, otherwise, ...)
                                  while_(test, body, None, Variables(lambda: x, live names))

A block becomes a function that shares the frame's variables, and returns how it ended.
"""

import ast
import copy
import itertools
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

from gradmesh.api.python import names
from gradmesh.api.python.names import NONE, Live, Names
from gradmesh.api.python.rewrite_expressions import (
    FRAME_READERS,
    HOOKS,
    Expressions,
    Frame,
    cells_of,
    depth_of,
    hook,
    later,
    load,
    operator_name,
    taking,
)
from gradmesh.api.python.source import Definition, nested_code

type Block = list[ast.stmt]
# A number for each `try`.
_SITES = itertools.count()


class CannotRewrite(Exception):
    pass


def _needs_own_frame(body: Block) -> bool:
    """Whether its blocks cannot become functions, so that its control flow stays Python's."""
    for node in names.own_nodes(body):
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.TryStar):
            return True
        if isinstance(node, ast.Name) and node.id in FRAME_READERS - {"globals"}:
            return True
        if isinstance(node, ast.Try) and any(
            map(names.may_jump, [*node.finalbody, *(node.body if node.orelse else ())])
        ):
            return True
    return False


def _plain(block: Block) -> Block:
    """The block with no `assert` or annotation, and with what follows an `if` that always jumps
    on one side moved to its other side."""
    found: Block = []
    for position, node in enumerate(block):
        if isinstance(node, ast.Assert):
            error = ast.Call(load("AssertionError"), [node.msg] if node.msg else [], [])
            failing = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error)], [])
            node = ast.copy_location(ast.Pass() if sys.flags.optimize else failing, node)
            ast.fix_missing_locations(node)
        elif isinstance(node, ast.AnnAssign):
            plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
            node = ast.copy_location(plain, node)
        found.append(node)
        is_last = isinstance(node, names.JUMPS)
        if isinstance(node, ast.If) and any(map(names.always_jumps, (node.body, node.orelse))):
            is_last = True
            (node.orelse if names.always_jumps(node.body) else node.body).extend(
                block[position + 1 :]
            )
        if not isinstance(node, (*names.FUNCTIONS, ast.ClassDef)):
            for part in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
                for field in ("body", "orelse", "finalbody"):
                    if isinstance(getattr(part, field, None), list):
                        setattr(part, field, _plain(getattr(part, field)))
        if is_last:
            break
    return found


class _Statements(Expressions):
    def __init__(self, free: Names) -> None:
        super().__init__(free)
        self._bound_by: dict[ast.AST, Names] = {}
        self._numbers = itertools.count()
        self._sites: dict[ast.stmt, int] = {}
        # Whether this function's control flow stays Python's, and whether its blocks return exits.
        self._is_native = self._returns_exits = False
        self._live = Live(NONE, NONE, NONE, NONE)

    def function(self, node: ast.FunctionDef) -> ast.FunctionDef:
        body, arguments = node.body, names.parameters(node.args)
        outer = names.declared(body, ast.Global), names.declared(body, ast.Nonlocal)
        assigned = names.bound(body) - outer[0] - outer[1]
        for inner in names.own_nodes(body):
            name = inner.target.id if isinstance(inner, ast.NamedExpr) else None
            if (name or names.name_bound_by(inner)) in outer[0] | outer[1]:
                raise CannotRewrite
        for argument in arguments:
            argument.annotation = None
        own = assigned | {x.arg for x in arguments}
        shared = own & {
            name
            for inner in ast.walk(node)
            if isinstance(inner, ast.Nonlocal)
            for name in inner.names
        }
        saved = self._is_native, self._returns_exits
        self.frames.append(Frame(own, *outer, arguments[0].arg if arguments else None))
        self._is_native, self._returns_exits = _needs_own_frame(body), False
        body = _plain(body)
        live = Live(NONE, NONE, NONE, names.captured(body) & own)
        # A bare annotation makes a name local, although only nested blocks assign it.
        start: Block = [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(0), None, 1)
            for name in sorted(assigned - {x.arg for x in arguments})
        ]
        start += self._declarations(NONE)
        start += [ast.Expr(hook("born_cells", cells_of(shared)))] if shared else []
        start += [ast.Expr(hook("born", load(node.args.kwarg.arg)))] if node.args.kwarg else []
        if self._is_native or not any(map(self._jumps_within, body)):
            node.body = [*start, *self._block(body, live)]
        else:
            whole = self._as_function(body, live, start)
            node.body = [*start, ast.Return(hook("returned", ast.Call(whole, [], [])))]
        self.frames.pop()
        self._is_native, self._returns_exits = saved
        node.returns, node.type_params = None, []
        return node

    def _bound(self, block: Sequence[ast.AST]) -> Names:
        """As `names.bound`, but a long chain of `elif` is not walked again at each level."""
        for node in block:
            if node not in self._bound_by:
                if isinstance(node, ast.If):
                    self._bound_by[node] = self._bound([node.test, *node.body, *node.orelse])
                else:
                    self._bound_by[node] = names.bound([node])
        return NONE.union(*(self._bound_by[node] for node in block))

    def _declarations(self, assigned: Names) -> Block:
        frame = self.frames[-1]
        groups = [(ast.Global, frame.globals), (ast.Nonlocal, assigned & frame.own)]
        return [kind(sorted(own)) for kind, own in groups if own]

    def _jumps_within(self, node: ast.stmt) -> bool:
        return not isinstance(node, names.JUMPS) and names.may_jump(node)

    def _defined(self, assigned: Names, body: Block, before: Block, *parameters: str) -> ast.expr:
        name = f".{next(self._numbers)}"
        node = ast.FunctionDef(name, taking(*parameters), [*self._declarations(assigned), *body])
        before.append(ast.copy_location(node, body[0]))
        return load(name)

    def _as_function(self, block: Block, live: Live, before: Block, *parameters: str) -> ast.expr:
        """Define the block as a function, at the end of `before`."""
        if not block:
            return ast.Constant(None)
        assigned, saved, self._returns_exits = self._bound(block), self._returns_exits, True
        body = self._block(block, live)
        self._returns_exits = saved
        return self._defined(assigned, body, before, *parameters)

    def _variables(self, block: Sequence[ast.AST], live: Live) -> ast.expr:
        own = self._bound(block) & self.frames[-1].own
        return hook("Variables", cells_of(own), *(tuple(sorted(own & group)) for group in live))

    def _block(self, block: Block, live: Live) -> Block:
        lives = list(itertools.accumulate(block[:0:-1], lambda x, s: x.before([s]), initial=live))
        found: Block = []
        for position, (node, after) in enumerate(zip(block, lives[::-1], strict=False)):
            count = len(found)
            is_last = not self._is_native and self._jumps_within(node)
            if is_last:
                found.append(self._jumping(node, after, block[position + 1 :], live, found))
            elif self._is_control(node) and not self._is_native:
                found.append(ast.Expr(self._control(node, after, found)))
            else:
                self._live = after
                found.append(self.visit(node))
            for added in found[count:]:
                if not hasattr(added, "lineno"):
                    # Only the first line, which is what a traceback should show.
                    ast.copy_location(added, getattr(node, "test", getattr(node, "iter", node)))
            if is_last:
                break
        return found

    def _jumping(self, node: Any, after: Live, rest: Block, live: Live, before: Block) -> ast.stmt:
        if self._is_control(node):
            ending = self._control(node, after, before)
        else:
            assigned, self._live = names.bound([node]), after
            ending = ast.Call(self._defined(assigned, [self.visit(node)], before), [], [])
        if rest:
            variables = self._variables(rest, live)
            ending = hook("then", ending, self._as_function(rest, live, before), variables)
        return ast.Return(ending)

    def _is_control(self, node: ast.stmt) -> bool:
        is_new_try = isinstance(node, ast.Try) and bool(node.handlers) and node not in self._sites
        return is_new_try or isinstance(node, ast.If | ast.For | ast.While)

    def _control(self, node: Any, live: Live, before: Block) -> ast.expr:
        if isinstance(node, ast.Try):
            self._sites[node] = next(_SITES)
            variables = self._variables([node], live)
            return hook(
                "try_", self._sites[node], self._as_function([node], live, before), variables
            )
        if isinstance(node, ast.If):
            variables = self._variables([*node.body, *node.orelse], live)
            arms = [self._as_function(block, live, before) for block in (node.body, node.orelse)]
            return hook("if_", self.test(node.test), *arms, variables)
        inside = live.inside(node)
        head = node.target if isinstance(node, ast.For) else node.test
        variables = self._variables([head, *node.body], inside)
        last = self._variables(node.orelse, live)
        orelse = self._as_function(node.orelse, live, before)
        if isinstance(node, ast.For):
            assign = ast.copy_location(ast.Assign([head], load(".item")), head)
            ast.fix_missing_locations(assign)
            body = self._as_function([assign, *node.body], inside, before, ".item")
            return hook("for_", self.header(node.iter), body, orelse, variables, last)
        assigned = names.bound([head])
        test = self._defined(
            assigned, [ast.copy_location(ast.Return(self.test(head)), head)], before
        )
        body = self._as_function(node.body, inside, before)
        return hook("while_", test, body, orelse, variables, last)

    def _kind(self, name: str) -> str:
        return "local" if name == ".item" else super()._kind(name)

    def _blocks(self, node: Any, live: Live) -> Any:
        for field in ("body", "orelse", "finalbody"):
            if getattr(node, field, None):
                setattr(node, field, self._block(getattr(node, field), live))
        return node

    def visit_If(self, node: ast.If | ast.While) -> Any:
        node.test = self.decided(node.test)
        return self._blocks(node, self._live)

    visit_While = visit_If

    def visit_For(self, node: ast.For) -> Any:
        node.iter = hook("each", self.visit(node.iter), depth_of(node.target))
        node.target = self.visit(node.target)
        return self._blocks(node, self._live)

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        return node if self._is_native else ast.Return(hook("jumping", type(node).__name__.upper()))

    visit_Continue = visit_Break

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        value = node.value and self.visit(node.value)
        return ast.Return(hook("jumping", "RETURN", value) if self._returns_exits else value)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        value, depth = self.visit(node.value), max(map(depth_of, node.targets))
        targets = list(map(self.visit, node.targets))
        return ast.Assign(targets, hook("opened", value, depth) if depth else value)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        name, value = operator_name(node.op), self.visit(node.value)
        if isinstance(node.target, ast.Name):
            old = self.visit(ast.copy_location(load(node.target.id), node.target))
            return ast.Assign([self.visit(node.target)], hook("in_place", name, old, value))
        target = self.visit(node.target)
        return ast.Expr(hook("update", hook("fetched", target.value, target.slice), name, value))

    def visit_Raise(self, node: ast.Raise) -> ast.stmt:
        cause = node.cause and self.visit(node.cause)
        return ast.Raise(node.exc and hook("raising", self.visit(node.exc)), cause)

    def visit_Try(self, node: Any) -> Any:
        # An exception may skip any assignment.
        live = self._live._replace(always=self._live.always | self._live.before([node]).next)
        caught = [x.type or load("BaseException") for x in node.handlers]
        kinds = later(ast.Tuple(copy.deepcopy(caught), ast.Load()))
        for handler in node.handlers:
            handler.body = [ast.Expr(hook("handling")), *self._block(handler.body, live)]
        self._blocks(node, live)
        if caught:
            node.body = [
                ast.With([ast.withitem(hook("catching", kinds, self._sites.get(node)))], node.body)
            ]
        return node

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With) -> Any:
        for own in node.items:
            own.context_expr = hook("manager", self.visit(own.context_expr))
            own.optional_vars = own.optional_vars and self.visit(own.optional_vars)
        return self._blocks(node, self._live)

    def visit_Match(self, node: ast.Match) -> Any:
        patterns = (x for case in node.cases for x in ast.walk(case.pattern))
        classes = [copy.deepcopy(x.cls) for x in patterns if isinstance(x, ast.MatchClass)]
        node.subject, live = hook("subject", self.visit(node.subject), *classes), self._live
        for case in node.cases:
            case.guard = case.guard and self.decided(case.guard)
            self._blocks(case, live)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        node.decorator_list = [hook("callee", self.visit(x)) for x in node.decorator_list]
        self.defaults(node.args)
        return self.function(node)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.stmt:
        return ast.Pass()

    visit_Nonlocal = visit_Global

    def _untouched(self, node: ast.stmt) -> ast.stmt:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_TypeAlias = _untouched


def _mangle(node: ast.AST, class_name: str) -> None:
    """Spell out private names, since hooks get attributes as strings."""
    for inner in ast.walk(node):
        for field in ("id", "attr", "name", *["arg"] * isinstance(inner, ast.arg)):
            name = getattr(inner, field, None)
            if isinstance(name, str) and name.startswith("__") and not name.endswith("__"):
                setattr(inner, field, f"_{class_name.lstrip('_')}{name}")


def _class_around(code: CodeType) -> str | None:
    parts = code.co_qualname.split(".")
    pairs = list(itertools.pairwise(parts))[::-1]
    return next((x for x, after in pairs if "<locals>" not in (x, after)), None)


def _named(code: CodeType, name: str) -> CodeType:
    """Blocks take the name of their function, for tracebacks."""
    name = name if code.co_name.startswith(".") else code.co_name
    constants = [_named(x, name) if isinstance(x, CodeType) else x for x in code.co_consts]
    return code.replace(co_name=name, co_consts=tuple(constants))


def rewritten(definition: Definition, code: CodeType) -> CodeType:
    """Code with the free variables of `code`, and one more for the hooks."""
    original = copy.deepcopy(definition)
    if class_name := _class_around(code):
        _mangle(original, class_name)
    body = original.body
    if isinstance(body, ast.expr):
        body = [ast.copy_location(ast.Return(body), body)]
    node = ast.copy_location(ast.FunctionDef(".function", original.args, body), original)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    free = [*code.co_freevars, HOOKS]
    node = _Statements(frozenset(code.co_freevars)).function(node)
    factory = ast.copy_location(ast.FunctionDef(".factory", taking(*free), [node]), original)
    module = ast.fix_missing_locations(ast.Module([factory], []))
    compiled = compile(module, code.co_filename, "exec", dont_inherit=True)
    found = next(own for own in nested_code(compiled) if own.co_name == ".function")
    return _named(found, code.co_name).replace(co_qualname=code.co_qualname)
