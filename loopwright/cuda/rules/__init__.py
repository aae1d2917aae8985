"""The sketch rules for GPUs. A launch costs microseconds, so they fuse whatever they can."""

from loopwright.cuda.launch_plan import plan_launches
from loopwright.cuda.rules.chains import chain_rows
from loopwright.cuda.rules.contractions import tile_contraction, tiles_as_matmul
from loopwright.cuda.rules.fusion import fuse_epilogues, inline_stages, row_group
from loopwright.cuda.rules.maps import spread_map
from loopwright.cuda.rules.reductions import divide_long_reductions, spread_reduction, spread_rows
from loopwright.scheduler.rules.context import RuleContext


def bind_stages(context: RuleContext) -> None:
    for name in reversed(context.schedule.stages):
        fused = {stage.epilogue for stage in context.schedule._stages.values()}
        if name in fused or name in context.constants() or not context.is_free(name):
            continue
        if tiles_as_matmul(context, name):
            tile_contraction(context, name)
        elif (group := row_group(context, name)) is not None:
            spread_rows(context, name, group)
        elif context.definition(name).reduction is not None:
            spread_reduction(context, name)
        else:
            spread_map(context, name)


def check_limits(context: RuleContext) -> None:
    """A candidate that no device could launch ends here, before anything is compiled."""
    plan_launches(context.schedule)


GPU_RULES = (
    inline_stages,
    divide_long_reductions,
    chain_rows,
    fuse_epilogues,
    bind_stages,
    check_limits,
)
