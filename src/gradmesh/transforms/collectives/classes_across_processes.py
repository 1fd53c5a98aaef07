"""`across_processes` for programs that classes of devices share.

    s = Pooled(AllReduce)(x)   ->   t = Pooled(AllReduce)(x), in the team; ticket = Remote(t)
                                    a barrier; t = Remote(ticket); s = Pass(t), from the leader

Only the classes of leaders get the `Remote`s. A thread that waits for one device's transfer runs no
other device meanwhile, so the barrier sees to it that all have started theirs.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradmesh.ir import Program, Value, Values, bind
from gradmesh.layout import Mesh
from gradmesh.layout.groups import Groups
from gradmesh.primitives.communication.collectives import Collective, resized
from gradmesh.primitives.communication.messages import Remote
from gradmesh.primitives.communication.pooled import Pass, Pooled
from gradmesh.transforms.collectives.across_processes import Device, split_at_processes
from gradmesh.transforms.collectives.crossings import Member
from gradmesh.transforms.collectives.through_pools import pool_place


class _PooledMember(Member):
    def __init__(self, op: Pooled, device: int, share: int) -> None:
        super().__init__(op.collective, device, share)
        self._teams = op.groups.local_teams()
        self._is_alone = len(self._teams.members) == share

    def local(self, op: Collective, x: Value) -> Value:
        if self._is_alone:
            return x
        return Pooled(
            op.dims, self.team, replace(op, group=self.team), self._teams, timeout=op.timeout
        )(x)

    def handed_out(
        self, leader: int, x: Value, like: Value, axis: int = 0, lengths: Sequence[int] = ()
    ) -> Value:
        if self._is_alone:
            return x
        teams, leads = self._teams, self.device == leader
        pool = resized(like.type, axis, sum(lengths)) if lengths else like.type
        starts = list(itertools.accumulate(lengths[:-1], initial=0))
        writes = (pool_place(teams, pool, pool.shape, axis, [0]),) * leads
        read = pool_place(teams, like.type, pool.shape, axis, starts)
        return Pass((), (), teams, pool.nbytes, writes, (read,), timeout=self.op.timeout)(
            *[x] * leads
        )


class _Class(Device):
    def __init__(self, mesh: Mesh, program: Program, id: int, share: int) -> None:
        super().__init__(program, id, share)
        self._barrier = Pass((), (), Groups.whole(mesh).local_teams(), 0, (), ())

    def member(self, op: Collective) -> Member:
        if isinstance(op, Pooled):
            return _PooledMember(op, self.id, self.share)
        return super().member(op)

    def call(self, op: Remote, operands: Values) -> Values:
        if op.phase == "whole":
            ticket = self.call(replace(op, phase="start"), operands)
            return self.call(replace(op, phase="finish"), ticket)
        results = bind(replace(op, is_shared=True), *operands) if op.parts else []
        if op.phase == "start":
            bind(self._barrier)
        return results


def split_classes_at_processes(
    programs: Sequence[Program], mesh: Mesh, firsts: Sequence[int]
) -> Sequence[Program]:
    """`firsts` holds the device for which each program was written."""
    return split_at_processes(programs, mesh.local_device_ids, firsts, partial(_Class, mesh))
