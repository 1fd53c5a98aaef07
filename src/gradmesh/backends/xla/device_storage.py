"""Arrays on XLA's devices.

On a spread grid every shard is padded to the shape of the first, which is the largest. On one
device the array is stored whole.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np

from gradmesh.backends.xla.devices import Grid, grid_of, refuse_fork
from gradmesh.ir import ArrayType, Constant, NDArray, Shape
from gradmesh.layout import Layout, box_shape

# For each value from the host: the key of the layout in which it was last uploaded, and that copy.
_uploads: WeakKeyDictionary[Constant, tuple[str, Any]] = WeakKeyDictionary()


def _corner(shape: Shape) -> tuple[Any, ...]:
    return (*map(slice, shape), ...)


class DeviceStorage:
    """How arrays of one type and layout lie on the devices."""

    def __init__(self, grid: Grid, type: ArrayType, layout: Layout) -> None:
        self.type = type
        self.layout = layout
        self.sharding = grid.sharding(layout)
        self.boxes = [layout.box(type.shape, device) for device in range(layout.mesh.size)]
        self.shard_shape = box_shape(self.boxes[0])
        self.shape = type.shape
        self._grid = grid
        if grid.is_spread:
            pieces = [
                np.prod(layout.mesh.sizes(dims), dtype=int) for dims in layout.axes(type.ndim)
            ]
            self.shape = tuple(int(n * p) for n, p in zip(self.shard_shape, pieces, strict=True))

    def on_devices(self, x: Constant) -> Any:
        """The array on the devices. It is copied there once."""
        x = x.settled()
        copy = (x.layout.key, x.array) if type(x) is DeviceConstant else _uploads.get(x)
        if copy is not None and copy[0] == self.layout.key:
            return copy[1]
        if not self.type.shape and x.layout != self.layout:
            # A Python number is new at each call, and JAX passes it fastest as it is.
            return np.array(x.whole())
        with jax.enable_x64(True):
            _uploads[x] = copy = self.layout.key, self._upload(x)
        return copy[1]

    def _upload(self, x: Constant) -> Any:
        # XLA may read the host's memory after the call has returned, so it gets a private copy.
        if not self._grid.is_spread:
            return jax.device_put(np.array(x.whole(), order="C"), self.sharding)
        placed = x if x.layout == self.layout else Constant(x.type, self.layout, x.whole())
        devices = [self._grid.devices[d] for d in self.layout.mesh.local_device_ids]
        shards = jax.device_put(list(map(self._padded, placed.shards())), devices)
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, shards)

    def _padded(self, shard: NDArray) -> NDArray:
        padded = np.zeros(self.shard_shape, self.type.dtype)
        padded[_corner(shard.shape)] = shard
        return padded


class DeviceConstant(Constant):
    """A result, which stays on the devices and is fetched when the host first reads it."""

    __slots__ = ("_fetched", "array")

    def __init__(self, storage: DeviceStorage, array: jax.Array) -> None:
        super().__init__(storage.type, storage.layout)
        self.array = array
        self._fetched: Constant | None = None

    def whole(self) -> NDArray:
        return self._on_host().whole()

    def shards(self) -> Sequence[NDArray]:
        return self._on_host().shards()

    def _on_host(self) -> Constant:
        if self._fetched is None:
            refuse_fork()
            self._fetched = self._fetch(self.array)
        return self._fetched

    def _fetch(self, array: jax.Array) -> Constant:
        layout, grid = self.layout, grid_of(self.layout.mesh)
        if not grid.is_spread or layout.is_replicated:
            return Constant(self.type, layout, np.asarray(array))
        padded = {shard.device: shard.data for shard in array.addressable_shards}
        shards = [
            np.asarray(padded[grid.devices[d]])[_corner(box_shape(layout.box(self.shape, d)))]
            for d in layout.mesh.local_device_ids
        ]
        return Constant(self.type, layout, shards=shards)
