"""The steps for GPUs. Each top-level stage is one launch."""

from typing import Self

from loopwright.errors import ScheduleError
from loopwright.loop_state.loops import Loop, LoopKind
from loopwright.loop_state.stage import Stage, Staging
from loopwright.loop_state.state import LoopState, StageName
from loopwright.loop_state.steps.trace import Step


class GpuSteps(LoopState):
    def bind(self, stage: StageName, loop: str, to: str) -> Self:
        """Give each iteration of a loop its own "block", or its own "thread" of a block.

        Block loops come first. Threads that share a reduce loop combine their results by warp
        shuffles. Of several thread loops, the innermost is the one whose threads are neighbours.
        A stage computed in another's loop shares out the threads that are left there, and is
        kept in shared memory if they each compute a part of it, or else in registers.
        """
        if to not in ("block", "thread"):
            raise ScheduleError(f'a loop is bound to "block" or "thread", not {to!r}')
        own = self._stage(stage)
        place = own.place_of(loop)
        old = own.loops[place]
        if old.kind is not LoopKind.SERIAL:
            raise ScheduleError(f"cannot bind loop {loop} of {own.name}: it is {old.kind}")
        loops = (*own.loops[:place], Loop(loop, old.reduces, LoopKind(to)), *own.loops[place + 1 :])
        return self._on_gpu(("bind", self._place(own.name), place, to), own._replace(loops=loops))

    def cache_shared(self, stage: StageName, loop: str) -> Self:
        """In each iteration of a loop, the block loads what it is to read into shared memory.

        Each factor of a product gets a tile, and any other body one tile. All the threads fill
        the tiles together, in the order of the source's memory and by vectors where they can.
        """
        own = self._stage(stage)
        if own.staging is not None:
            raise ScheduleError(f"{own.name} is cached at loop {own.staging.loop} already")
        step: Step = ("cache_shared", self._place(own.name), own.place_of(loop))
        return self._on_gpu(step, own._replace(staging=Staging(loop)))

    def double_buffer(self, stage: StageName) -> Self:
        """Fetch the next tiles of `cache_shared` while the present ones are in use."""
        own = self._stage(stage)
        if own.staging is None or own.staging.copies > 1:
            raise ScheduleError(f"double_buffer applies once, after cache_shared of {own.name}")
        staging = own.staging._replace(copies=2)
        return self._on_gpu(("double_buffer", self._place(own.name)), own._replace(staging=staging))

    def fuse_epilogue(self, stage: StageName) -> Self:
        """Compute a reduction's one element-wise reader from the results still in registers."""
        own = self._stage(stage)
        readers = self._readers(own.name)
        if own.epilogue is not None or len(readers) != 1 or own.name in self._outputs:
            raise ScheduleError(
                f"cannot fuse an epilogue into {own.name}: it must be an intermediate with one "
                "reader, and have none yet"
            )
        step: Step = ("fuse_epilogue", self._place(own.name))
        return self._on_gpu(step, own._replace(epilogue=readers[0].name))

    def keep_resident(self, stage: StageName, blocks: int) -> Self:
        """Cap each thread's registers, so that this many blocks fit one multiprocessor.

        One block then computes while another waits at a barrier. What does not fit is spilled.
        """
        own = self._stage(stage)
        if type(blocks) is not int or blocks < 1:
            raise ScheduleError(f"keep_resident takes a positive number of blocks, not {blocks!r}")
        step: Step = ("keep_resident", self._place(own.name), blocks)
        return self._on_gpu(step, own._replace(resident=blocks))

    def _on_gpu(self, step: Step, stage: Stage) -> Self:
        marked = self._with_origin({})
        marked._for_gpu = True
        return marked._updated(step, stage)
