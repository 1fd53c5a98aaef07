"""What the tests of the XLA backend share. They run on whatever devices JAX finds."""

import gradmesh as gm


def mesh(**dims):
    return gm.Mesh(dims, backend="xla")


def split(x, devices, axis=0):
    """The array with one axis split over an XLA mesh of that many devices."""
    return gm.relayout(x, gm.Layout([None] * axis + ["d"], mesh(d=devices)))


def use_xla_by_default(monkeypatch):
    """Make another module's tests run on XLA: every `Mesh` that they create gets that backend."""
    monkeypatch.setitem(gm.Mesh.__init__.__kwdefaults__, "backend", "xla")
