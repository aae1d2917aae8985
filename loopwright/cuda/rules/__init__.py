"""The sketch rules for GPUs. A launch costs microseconds, so they fuse whatever they can."""

from loopwright.cuda.launch_plan import plan_launches
from loopwright.cuda.rules.chains import chain_rows
from loopwright.cuda.rules.contractions import is_contraction, tile_contraction
from loopwright.cuda.rules.fusion import fuse_epilogues, inline_stages, row_group
from loopwright.cuda.rules.maps import spread_map
from loopwright.cuda.rules.reductions import divide_long_reductions, spread_reduction, spread_rows
from loopwright.scheduler.rules.context import Draft


def bind_stages(draft: Draft) -> None:
    for name in reversed(draft.schedule.stages):
        fused = {stage.epilogue for stage in draft.schedule._stages.values()}
        if name in fused or name in draft.constants() or not draft.is_free(name):
            continue
        if is_contraction(draft, name):
            tile_contraction(draft, name)
        elif (group := row_group(draft, name)) is not None:
            spread_rows(draft, name, group)
        elif draft.definition(name).reduction is not None:
            spread_reduction(draft, name)
        else:
            spread_map(draft, name)


def check_limits(draft: Draft) -> None:
    """A candidate that no device could launch ends here, before anything is compiled."""
    plan_launches(draft.schedule)


GPU_RULES = (
    inline_stages,
    divide_long_reductions,
    chain_rows,
    fuse_epilogues,
    bind_stages,
    check_limits,
)
