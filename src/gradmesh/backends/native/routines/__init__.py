"""Operations that are whole routines. Importing a module registers its rules."""

from gradmesh.backends.native.routines import attention, convolution, pooling, top_k  # noqa: F401
