"""NumPy's universal functions, called on gradmesh's arrays."""

from typing import Any

import numpy as np

from gradmesh.api.array import Array
from gradmesh.api.standard import elementary, elementwise, products

# NumPy knows its functions by the array API's names too.
_OWN: dict[object, Any] = {np.rint: elementwise.round} | {
    getattr(np, name, None): getattr(chapter, name)
    for chapter in (elementary, elementwise, products)
    for name in chapter.__all__
}


def apply_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """A plain call of a NumPy function that gradmesh has stays in gradmesh. The rest is NumPy's."""
    name = ufunc.__name__
    if (own := _OWN.get(ufunc)) and method == "__call__" and not options:
        return own(*inputs)
    targets = inputs[:1] if method == "at" else options.get("out", ())
    if any(isinstance(x, Array) for x in targets):
        raise TypeError(
            f"NumPy's {name} cannot write to an Array; assign the result, or use gm.add_at"
        )
    hosts = {k: np.asarray(v) if isinstance(v, Array) else v for k, v in options.items()}
    return getattr(ufunc, method)(
        *(np.asarray(x) if isinstance(x, Array) else x for x in inputs), **hosts
    )
