"""The emulator notices each kind of mistake, so that its silence elsewhere means something."""

from dataclasses import replace

import numpy as np
import pytest

from loopwright.compute_dag import Axis, Const, Op
from loopwright.errors import InternalError
from loopwright.loop_state.loops import LoopKind
from loopwright.lowering import ir
from loopwright.target.backend import backend_of
from tests.support.gpu.emulator import Emulator
from tests.support.gpu.execution import TARGET, default_schedule
from tests.support.gpu.workloads import product

BLOCK, THREAD = Axis("block", 2), Axis("thread", 64)
OUT, TILE = ir.Buffer("out", "int64", (2, 64)), ir.Buffer("tile", "int64", (64,))
FILL = ir.Store(TILE, (THREAD,), THREAD + 100 * BLOCK)
MIRROR = ir.Store(OUT, (BLOCK, THREAD), TILE[63 - THREAD])
SWAP = ir.Store(OUT, (BLOCK, THREAD), Op("shuffle", (THREAD, Const(5)), "int64"))


def run(*body):
    threads = ir.For(
        THREAD, THREAD.extent, (ir.Allocate(TILE, body, shared=True),), LoopKind.THREAD
    )
    launch = ir.For(BLOCK, BLOCK.extent, (threads,), LoopKind.BLOCK)
    out = np.zeros((2, 64), np.int64)
    Emulator(ir.Function("main", (OUT,), (), (launch,)))([out])
    return out


def test_threads_exchange_values_through_shared_memory_and_shuffles():
    assert (run(FILL, ir.Barrier(), MIRROR) == np.add.outer([0, 100], np.arange(64)[::-1])).all()
    assert (run(SWAP) == np.arange(64) ^ 5).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ((FILL, MIRROR), "reads what another thread writes"),
        ((FILL, ir.Barrier(), MIRROR, FILL), "writes what another thread reads"),
        ((ir.Store(TILE, (THREAD // 2,), THREAD),), "writes what another thread writes"),
        ((ir.Store(OUT, (Const(0), THREAD), BLOCK),), "out is a race"),
        ((ir.Store(OUT, (BLOCK, THREAD + 1), THREAD),), "index 1 is 64"),
        ((ir.Store(TILE, (THREAD - 1,), THREAD),), "index 0 is -1"),
        ((ir.If(THREAD < 9, (FILL,)), ir.Barrier(), MIRROR), "never written"),
        ((ir.If(THREAD < 32, (ir.Barrier(),)),), "reach a barrier"),
        ((ir.If(THREAD < 40, (SWAP,)),), "reach a shuffle"),
    ],
)
def test_a_mistake_is_reported(body, message):
    with pytest.raises(InternalError, match=message):
        run(*body)


@pytest.mark.parametrize("double", [False, True])
def test_every_barrier_of_a_tiled_product_is_needed(double):
    values = {"contraction0.double_buffer": double, "contraction0.slices": 1}
    main = backend_of(TARGET).lower(default_schedule(product(32, 32, 64), **values)).main
    barriers = [stmt for stmt in ir.walk(main.body) if isinstance(stmt, ir.Barrier)]
    assert len(barriers) == 2
    arrays = [np.ones(buffer.shape, np.float32) for buffer in main.buffers]

    def without(barrier, block):
        kept = (stmt for stmt in block if stmt is not barrier)
        return tuple(ir.map_blocks(stmt, lambda inner: without(barrier, inner)) for stmt in kept)

    for barrier in barriers:
        with pytest.raises(InternalError, match="race"):
            Emulator(replace(main, body=without(barrier, main.body)))(arrays)
