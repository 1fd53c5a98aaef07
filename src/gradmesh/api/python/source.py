"""The syntax tree of a function, if its source is at hand and still says what it does."""

import ast
import dis
import functools
import linecache
import os
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

type Definition = ast.FunctionDef | ast.Lambda

# These depend on the rest of a module, of which a notebook compiles one statement at a time.
_INCIDENTAL = frozenset(["PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN"])
_STDIN = "/dev/stdin"


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _fingerprint(code: CodeType) -> list[Any]:
    steps = [
        (step.opname, None if step.opcode in dis.hasjump else repr(step.argval))
        for own in nested_code(code)
        for step in dis.get_instructions(own)
        if step.opname not in _INCIDENTAL and not isinstance(step.argval, CodeType)
    ]
    return [code.co_varnames, *steps]


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[dict[int, list[CodeType]], dict[int, list[Definition]]]:
    """A file's functions by their first lines, compiled and as trees."""
    codes: dict[int, list[CodeType]] = {}
    nodes: dict[int, list[Definition]] = {}
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    for code in nested_code(module):
        codes.setdefault(code.co_firstlineno, []).append(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min(own.lineno for own in (node, *getattr(node, "decorator_list", ())))
            nodes.setdefault(first, []).append(node)
    return codes, nodes


def _holds(node: ast.Lambda, code: CodeType) -> bool:
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return all(
        start <= (line, column) and (last, end_column) <= end
        for line, last, column, end_column in code.co_positions()
        if line is not None and end_column and (column, line) != (end_column, last)
    )


def definition_of(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    """None if there is no source, or if the file has been edited since it was run."""
    lines = linecache.getlines(code.co_filename, namespace)
    # The interactive interpreter and `python -c` keep their text by code object.
    lines = lines or getattr(linecache, "_getlines_from_code", lambda _: [])(code)
    if not lines and code.co_filename == "<stdin>" and os.path.isfile(_STDIN):
        # A script that comes from a file can be read again, unlike one from a pipe.
        lines = linecache.getlines(os.path.realpath(_STDIN))
    try:
        codes, nodes = _parsed("".join(lines))
    except SyntaxError:
        return None
    candidates = [x for x in codes.get(code.co_firstlineno, ()) if x.co_name == code.co_name]
    # pytest compiles `assert` in its own way.
    is_pytests = any("@pytest_ar" in own.co_names for own in nested_code(code))
    is_same = is_pytests or code in candidates
    if not is_same and _fingerprint(code) not in map(_fingerprint, candidates):
        return None
    found = [
        node
        for node in nodes.get(code.co_firstlineno, ())
        if (node.name == code.co_name if isinstance(node, ast.FunctionDef) else _holds(node, code))
    ]
    # Of nested lambdas, the walk finds the innermost last.
    return found[-1] if found else None
