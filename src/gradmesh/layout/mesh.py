"""A grid of devices with named dimensions."""

import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from types import MappingProxyType
from typing import Any

from gradmesh.errors import LayoutError
from gradmesh.layout.job import joined

BACKENDS = ("native", "xla")
DEFAULT_TIMEOUT = 300
MOST_DEVICES = 1 << 20

# The layers that hold threads or memory for meshes add a function here that lets go of them.
on_close: list[Callable[[Mesh], None]] = []


class Mesh:
    """Devices in a grid with named dimensions; device ids are row-major.

    A mesh is a plain value: two with the same dimensions, backend and devices are equal.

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
        timeout: float = DEFAULT_TIMEOUT,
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
            {str(name): operator.index(size) for name, size in dims.items()}
        )
        self.size: int = math.prod(self.dims.values())
        self.backend = backend
        self.timeout = timeout
        if self.size > MOST_DEVICES:
            raise LayoutError(f"Mesh takes at most {MOST_DEVICES:,} devices, got {self.size:,}")
        self.local_device_ids: tuple[int, ...] = self._local_share()
        self.is_local = len(self.local_device_ids) == self.size
        self.devices = None if devices is None else self._physical(tuple(devices))
        # The core to which each local device's thread is pinned, if any is.
        self.local_cores: tuple[int, ...] | None = None
        if self.devices is not None and backend == "native":
            self.local_cores = tuple(self.devices[device] for device in self.local_device_ids)
        own = self.local_device_ids[0], self.local_device_ids[-1]
        self._key = (tuple(self.dims.items()), backend, self.devices, own)
        self._hash = hash(self._key)
        self._owner = os.getpid()

    def require_own(self) -> None:
        """Refuse a mesh whose threads and connections stayed behind in a parent process."""
        if self.dims and self._owner != os.getpid():
            raise LayoutError(
                f"{self} was inherited through fork, and its devices belong to the parent process; "
                "make a new Mesh here, or start processes with 'spawn' or `gradmesh run`"
            )

    def _local_share(self) -> tuple[int, ...]:
        if not self.dims:
            return (0,)
        job = joined(self.timeout)
        share, left_over = divmod(self.size, job.size)
        if left_over:
            raise LayoutError(
                f"a mesh of {self.size} devices cannot be shared equally by {job.size} "
                "processes; make its size a multiple of gm.process_count()"
            )
        return tuple(range(job.rank * share, (job.rank + 1) * share))

    def _physical(self, devices: Sequence[int]) -> tuple[int, ...]:
        if len(devices) != self.size:
            raise LayoutError(
                f"Mesh of {self.size} devices needs as many entries in devices=, got {len(devices)}"
            )
        for number in devices:
            if isinstance(number, bool) or not hasattr(number, "__index__") or number < 0:
                raise LayoutError(
                    f"Mesh needs numbers of cores or accelerators in devices=, got {number!r}"
                )
        cores = os.cpu_count() or 1
        highest = max(devices[device] for device in self.local_device_ids)
        if self.backend == "native" and highest >= cores:
            raise LayoutError(
                f"Mesh got core {highest} in devices=, but this machine has cores 0 to {cores - 1}"
            )
        return tuple(map(operator.index, devices))

    def host_mesh(self) -> Mesh:
        """The native mesh with the same dimensions, for work that stays on the CPU."""
        return self if self.backend == "native" else Mesh(self.dims, timeout=self.timeout)

    def close(self) -> None:
        """Let go of idle threads and cached plans now. Arrays stay valid, and use starts afresh."""
        for release in on_close:
            release(self)

    def __enter__(self) -> Mesh:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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

    def ranks(self, dims: tuple[str, ...]) -> tuple[int, ...]:
        """`rank` for every device."""
        return _ranks(tuple(self.dims.items()), dims)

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
        timeout = "" if self.timeout == DEFAULT_TIMEOUT else f", timeout={float(self.timeout)}"
        return f"Mesh({dict(self.dims)}{backend}{devices}{timeout})"

    def __reduce__(self) -> tuple[Any, ...]:
        options = partial(Mesh, backend=self.backend, devices=self.devices, timeout=self.timeout)
        return options, (dict(self.dims),)


@lru_cache(maxsize=64)
def _ranks(sizes: tuple[tuple[str, int], ...], dims: tuple[str, ...]) -> tuple[int, ...]:
    ranks = [0]
    for name, size in sizes:
        minor = dims[dims.index(name) + 1 :] if name in dims else ()
        step = math.prod(dict(sizes)[other] for other in minor) * (name in dims)
        ranks = [rank + step * position for rank in ranks for position in range(size)]
    return tuple(ranks)


# The single device of an array that was given no layout. Every process has its own.
NO_MESH = Mesh({})
