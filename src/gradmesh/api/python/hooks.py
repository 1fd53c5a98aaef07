"""All that rewritten code calls. Outside a trace, each does what Python would."""

# ruff: noqa: F401

from gradmesh.api.python.access import (
    Attributes,
    Items,
    attribute,
    born_cells,
    cells,
    fetched,
    free,
    global_,
    globals_,
    item,
    namespace,
    update,
)
from gradmesh.api.python.branches import (
    Variables,
    and_,
    choose,
    decided,
    handling,
    if_,
    jumping,
    not_,
    or_,
    returned,
    then,
    truth,
)
from gradmesh.api.python.builtins import field, joined
from gradmesh.api.python.calls import callee, header_callee, manager, subject
from gradmesh.api.python.comprehensions import listed, over, unzipped
from gradmesh.api.python.deferred import raising
from gradmesh.api.python.folds import fold
from gradmesh.api.python.handlers import catching, try_
from gradmesh.api.python.loops import for_, while_
from gradmesh.api.python.operators import as_key, binary, compare, in_place, unary
from gradmesh.api.python.values import born, each, opened, usable

local, slice_ = usable, slice
