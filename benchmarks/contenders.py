"""Each library's best set-up for a workload, behind one interface.

Run as a script, this serves one contender: each line of input is a request, answered by a line.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
from programs import PROGRAMS


def _nested(function, arguments, axes):
    if isinstance(arguments, list):
        return [_nested(function, *pair) for pair in zip(arguments, axes, strict=True)]
    return function(arguments, axes)


def _leaves(tree):
    return [x for part in tree for x in _leaves(part)] if isinstance(tree, list | tuple) else [tree]


def gradmesh_call(workload, size, devices):
    """With no devices, the arrays get no layout."""
    import gradmesh as gm

    def place(x, axis):
        if not devices:
            return gm.asarray(x)
        specs = [] if axis is None else [None] * axis + ["d"]
        return gm.relayout(x, gm.Layout(specs, gm.Mesh({"d": devices})))

    function, arguments, axes = workload(gm, size)
    compiled, placed = gm.compile(function), _nested(place, arguments, axes)
    return lambda: compiled(*placed)


class JaxNamespace:
    def __init__(self):
        import jax

        self._jax, self._differentiating = jax, False
        self.sigmoid, self.stop_gradient = jax.nn.sigmoid, jax.lax.stop_gradient
        self.scan, self.grad = jax.lax.scan, jax.grad

    def __getattr__(self, name):
        return getattr(self._jax.numpy, name)

    def add_at(self, x, indices, updates):
        return x.at[indices].add(updates)

    def dynamic_update_slice(self, x, update, starts):
        return self._jax.lax.dynamic_update_slice(x, update, starts)

    def value_and_grad(self, function):
        self._differentiating = True
        return self._jax.value_and_grad(function)

    def while_loop(self, cond, body, init):
        if not self._differentiating:
            return self._jax.lax.while_loop(cond, body, init)
        # JAX cannot reverse its own loop. With a checkpoint for each step, none is recomputed.
        from equinox.internal import while_loop

        return while_loop(cond, body, init, max_steps=4096, kind="checkpointed", checkpoints=4096)


def jax_call(workload, size, devices):
    import jax

    if "configured" not in vars(jax_call):
        jax_call.configured = jax.config.update("jax_num_cpu_devices", devices)
        jax.config.update("jax_enable_x64", True)
    function, arguments, axes = workload(JaxNamespace(), size)
    pairs = zip(_leaves(arguments), _leaves(axes), strict=True)
    if any(axis is not None and x.shape[axis] % devices for x, axis in pairs):
        return None  # JAX needs equal shards.
    mesh = jax.sharding.Mesh(jax.devices(), ["d"])

    def place(x, axis):
        spec = jax.P() if axis is None else jax.P(*[None] * axis, "d")
        return jax.device_put(x, jax.NamedSharding(mesh, spec) if devices > 1 else None)

    compiled, placed = jax.jit(function), _nested(place, arguments, axes)
    return lambda: jax.block_until_ready(compiled(*placed))


class TorchNamespace:
    def __init__(self, compiles):
        import torch

        self._torch, self._compiles = torch, compiles
        self.max, self.permute_dims, self.stop_gradient = torch.amax, torch.permute, torch.detach

    def __getattr__(self, name):
        return getattr(self._torch, name)

    def astype(self, x, dtype):
        return x.to(dtype)

    def pad(self, x, width):
        return self._torch.nn.functional.pad(x, (width,) * 2 * x.ndim)

    def add_at(self, x, indices, updates):
        return x.index_add(0, indices, updates)

    def dynamic_update_slice(self, x, update, starts):
        key = tuple(slice(int(s), int(s) + n) for s, n in zip(starts, update.shape, strict=True))
        x[key] = update
        return x

    def while_loop(self, cond, body, state):
        while cond(state):
            state = body(state)
        return state

    def scan(self, body, carry, xs, length=None):
        ys = []
        for x in [None] * length if xs is None else xs:
            carry, y = body(carry, x)
            ys.append(y)
        return carry, None if y is None else self._torch.stack(ys)

    def grad(self, function):
        return lambda *arguments: self.value_and_grad(function)(*arguments)[1]

    def value_and_grad(self, function):
        def both(first, *others):
            if self._compiles:
                return self._torch.func.grad_and_value(function)(first, *others)[::-1]
            leaves = [x.detach().requires_grad_() for x in _leaves(first)]
            value = function(leaves if isinstance(first, list) else leaves[0], *others)
            gradients = self._torch.autograd.grad(value, leaves)
            return value.detach(), gradients if isinstance(first, list) else gradients[0]

        return both


def torch_call(workload, size, compiles):
    import torch

    if compiles and getattr(workload, "loops", False):
        return None  # It would unroll every trip.
    function, arguments, axes = workload(TorchNamespace(compiles), size)
    torch.compiler.reset()
    function = torch.compile(function, dynamic=False) if compiles else function
    placed = _nested(lambda x, _: torch.from_numpy(x), arguments, axes)
    return lambda: function(*placed)


# For each contender: its library, how to make a call, and that function's last argument.
CONTENDERS = {
    "gradmesh": ("gradmesh", gradmesh_call, 2),
    "one core": ("gradmesh", gradmesh_call, 1),
    "8 devices": ("gradmesh", gradmesh_call, 8),
    "no layouts": ("gradmesh", gradmesh_call, 0),
    "JAX": ("jax", jax_call, 1),
    "JAX on 2": ("jax", jax_call, 2),
    "PyTorch": ("torch", torch_call, False),
    "torch.compile": ("torch", torch_call, True),
}


def _memory(field):
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(field))


def serve(name):
    library, make, option = CONTENDERS[name]
    if name == "one core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    __import__(library)
    answers, sys.stdout, call = sys.stdout, sys.stderr, None
    for line in sys.stdin:
        request, answer = json.loads(line), None
        if "seconds" in request:
            times, end = [], time.perf_counter() + request["seconds"]
            while (start := time.perf_counter()) < end:
                call()
                times.append(time.perf_counter() - start)
            answer = float(np.median(times))
        elif call := make(PROGRAMS[request["workload"]][0], request["size"], option):
            # This resets the peak.
            Path("/proc/self/clear_refs").write_text("5")
            resident = _memory("VmRSS")
            for _ in range(3):
                results = None
                results = call()
            answer = {"bytes": _memory("VmHWM") - resident}
            np.savez(request["results"], *map(np.asarray, _leaves(results)))
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
