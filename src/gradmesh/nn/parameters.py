"""Layouts for a whole model, by patterns on the names of its parameters."""

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from gradmesh.api import tree
from gradmesh.api.sharding.relayout import relayout
from gradmesh.errors import LayoutError
from gradmesh.layout import Layout, Mesh

type Rules = Mapping[str, Sequence[Any]]


def names_of(structure: tree.Structure) -> list[str]:
    """Each leaf's keys, positions and fields, joined by dots as PyTorch's names are."""
    return [".".join(map(str, path)) for path in structure.paths()]


def matching(what: str, patterns: Sequence[str], names: Sequence[str]) -> list[str | None]:
    """The first pattern that each name matches. A pattern that matches none is a mistake."""
    for pattern in patterns:
        if names and not any(fnmatchcase(name, pattern) for name in names):
            nearest = difflib.get_close_matches(pattern, names, 1, 0)[0]
            raise ValueError(
                f"{what} got the pattern {pattern!r}, which matches no parameter's whole name; "
                f"the nearest is {nearest!r}, and * stands for any text"
            )
    return [next((p for p in patterns if fnmatchcase(name, p)), None) for name in names]


def layouts(parameters: Any, mesh: Mesh, rules: Rules) -> Any:
    """A tree with a layout for each parameter.

    Args:
        parameters: A tree of arrays. Their names are paths such as `layers.0.up.weight`.
        mesh: The mesh of all the layouts.
        rules: Shell-style patterns, each with a layout's specs. The first that matches a name
            decides, and specs beyond the array's rank are ignored. With none, it is replicated.
    """
    leaves, structure = tree.flatten(parameters)
    names, found = names_of(structure), []
    for x, name, pattern in zip(
        leaves, names, matching("layouts", list(rules), names), strict=True
    ):
        try:
            specs = [] if pattern is None else Layout(rules[pattern], mesh).specs
        except (LayoutError, TypeError, ValueError) as error:
            error.add_note(f"in the rule {pattern!r}, for {name}")
            raise
        found.append(Layout(specs[: np.ndim(x)], mesh))
    return structure.unflatten(found)


def shard(parameters: Any, mesh: Mesh, rules: Rules) -> Any:
    """The parameters in their `layouts`. `{"*": ["data"]}` splits the rows of all of them."""
    return tree.map(relayout, parameters, layouts(parameters, mesh, rules))
