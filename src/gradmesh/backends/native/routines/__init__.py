"""Operations that are whole routines. Importing a module registers its rules."""

from gradmesh.backends.native.routines import (  # noqa: F401  # noqa: F401
    attention,
    complex_products,
    convolution,
    pooling,
    sorting,
    sparse,
    top_k,
)
from gradmesh.backends.native.routines.fourier import rules as fourier  # noqa: F401
from gradmesh.backends.native.routines.linalg import rules as linalg  # noqa: F401
