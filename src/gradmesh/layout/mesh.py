"""A grid of devices with named dimensions."""

import math
import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from gradmesh.errors import LayoutError
from gradmesh.layout.job import process_count, process_index

BACKENDS = ("native", "xla")


class Mesh:
    """Devices in a grid with named dimensions; device ids are row-major.

    Args:
        dims: The size of each dimension, by name.
        backend: `"native"` runs each device as a thread; `"xla"` runs through XLA.
        devices: The physical core or accelerator of each device id.
        timeout: Seconds that a collective waits for the other devices.
    """

    def __init__(
        self,
        dims: Mapping[str, int],
        *,
        backend: str = "native",
        devices: Sequence[int] | None = None,
        timeout: float = 300,
    ) -> None:
        if not isinstance(dims, Mapping):
            raise TypeError(f"Mesh needs a dict of sizes, such as {{'batch': 2}}, got {dims!r}")
        for name, size in dims.items():
            if not isinstance(name, str) or not name:
                raise LayoutError(f"Mesh needs non-empty strings as dimension names, got {name!r}")
            if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
                raise LayoutError(f"Mesh dimension {name!r} needs a positive integer, got {size!r}")
        if backend not in BACKENDS:
            raise LayoutError(f"Mesh needs a backend among {BACKENDS}, got {backend!r}")
        if not timeout > 0:
            raise ValueError(f"Mesh needs a positive timeout in seconds, got {timeout!r}")
        self.dims: Mapping[str, int] = MappingProxyType(
            {name: operator.index(size) for name, size in dims.items()}
        )
        self.size: int = math.prod(self.dims.values())
        self.backend = backend
        self.devices = None if devices is None else tuple(devices)
        self.timeout = timeout
        if self.devices is not None and len(self.devices) != self.size:
            raise LayoutError(
                f"Mesh of {self.size} devices needs as many entries in devices=, "
                f"got {len(self.devices)}"
            )
        self.local_device_ids: tuple[int, ...] = self._local_share()
        self.is_local = len(self.local_device_ids) == self.size
        self._key = (tuple(self.dims.items()), backend, self.devices)
        self._hash = hash(self._key)

    def _local_share(self) -> tuple[int, ...]:
        if not self.dims:
            return (0,)
        share, left_over = divmod(self.size, process_count())
        if left_over:
            raise LayoutError(
                f"a mesh of {self.size} devices cannot be shared equally by {process_count()} "
                "processes; make its size a multiple of gm.process_count()"
            )
        return tuple(range(process_index() * share, (process_index() + 1) * share))

    def coords(self, device_id: int) -> dict[str, int]:
        """The position of a device along each dimension."""
        if not 0 <= device_id < self.size:
            raise LayoutError(f"{self} has device ids 0 to {self.size - 1}, got {device_id}")
        coords, stride = {}, self.size
        for name, size in self.dims.items():
            stride //= size
            coords[name] = device_id // stride % size
        return coords

    def device_id(self, coords: Mapping[str, int] | Sequence[int]) -> int:
        """The device at a position, given by dimension name or in the dimensions' order."""
        if not isinstance(coords, Mapping) and len(coords) == len(self.dims):
            coords = dict(zip(self.dims, coords, strict=True))
        if (
            not isinstance(coords, Mapping)
            or coords.keys() != self.dims.keys()
            or not all(0 <= coords[name] < size for name, size in self.dims.items())
        ):
            raise LayoutError(f"{self} has no device at {coords!r}")
        device_id = 0
        for name, size in self.dims.items():
            device_id = device_id * size + coords[name]
        return device_id

    def sizes(self, dims: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.dims[name] for name in dims)

    def rank(self, device_id: int, dims: Sequence[str]) -> int:
        """A device's position in its group along `dims`."""
        coords, rank = self.coords(device_id), 0
        for name in dims:
            rank = rank * self.dims[name] + coords[name]
        return rank

    def group(self, device_id: int, dims: Sequence[str]) -> tuple[int, ...]:
        """The devices that differ from this one only along `dims`, in rank order."""
        origin = self.coords(device_id) | dict.fromkeys(dims, 0)
        members, names = [self.device_id(origin)], list(self.dims)
        for name in dims:
            stride = math.prod(self.sizes(names[names.index(name) + 1 :]))
            members = [base + step * stride for base in members for step in range(self.dims[name])]
        return tuple(members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        backend = "" if self.backend == "native" else f", backend={self.backend!r}"
        devices = "" if self.devices is None else f", devices={list(self.devices)}"
        return f"Mesh({dict(self.dims)}{backend}{devices})"


# The single device of an array that was given no layout. Every process has its own.
NO_MESH = Mesh({})
