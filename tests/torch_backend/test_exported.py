"""An ExportedProgram in `lw.compile` and `lw.tune`."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import loopwright as lw
from tests.support.pytorch import assert_same, compile_whole


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 4)
        self.register_buffer("offsets", torch.randn(16, 4), persistent=False)

    def forward(self, rows, gain, *, mask):
        scores = self.linear(rows) * gain + self.offsets[: rows.shape[1]]
        return {"scores": scores.masked_fill(mask[..., None], 0), "best": scores.argmax(-1)}


def run(model, **feeds):
    return list(map(torch.from_numpy, model.run(feeds)))


def test_names_dynamic_shapes_and_saving(tmp_path):
    module, sizes = Scorer(), {0: Dim.DYNAMIC, 1: Dim("seq", max=16)}
    example = (torch.randn(2, 5, 8), 2.0), {"mask": torch.rand(2, 5) > 0.5}
    program = export(module, *example, dynamic_shapes={"rows": sizes, "gain": None, "mask": sizes})
    lw.compile(program, dims={"seq": 4}).save(tmp_path / "scorer.lw")
    model = lw.load(tmp_path / "scorer.lw")
    assert [port.name for port in model.outputs] == ["scores", "best"]
    assert model.inputs[0].shape == ("rows_0", "seq", 8)
    for shape in ((1, 1), (3, 16)):
        rows, mask = torch.randn(*shape, 8), torch.rand(shape) > 0.5
        assert_same(run(model, rows=rows, mask=mask), module(rows, 2.0, mask=mask))
    with pytest.raises(lw.ShapeError, match=r"seq is 17, but .* at most 16"):
        run(model, rows=torch.randn(2, 17, 8), mask=torch.ones(2, 17, dtype=torch.bool))


@pytest.mark.slow
def test_a_derived_dimension_and_a_branch():
    module = Function(
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.view(-1, 2).amax(1),))
    )
    model = lw.compile(export(module, (torch.ones(8),), dynamic_shapes=({0: 2 * Dim("pairs")},)))
    for x in (torch.rand(6), -torch.rand(12)):
        assert_same(run(model, x=x), x.view(-1, 2).amax(1).sin() if x[0] > 0 else module(x))
    with pytest.raises(lw.ShapeError):
        run(model, x=torch.ones(7))


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_a_buffer_that_is_updated_becomes_state():
    model = lw.compile(export(Accumulator(), (x := torch.arange(3.0),)))
    module = Accumulator()
    for _ in range(3):
        assert_same(run(model, x=x), module(x))
    assert model.state["total"].tolist() == module.total.tolist()


@pytest.mark.parametrize(
    "function, reason",
    [
        (torch.lgamma, "aten.lgamma.default: there is no converter"),
        (nn.Dropout(), "it is random"),
        (lambda x: x.add_(1), "it writes to its input 'x'"),
        (lambda x: x * x.max().item(), "depends on a tensor's data"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_compiled_is_refused_with_the_reason(function, reason):
    with pytest.raises(lw.UnsupportedError, match=f"{reason}.*torch.compile"):
        lw.compile(export(Function(function), (torch.ones(3),)))


def test_a_plain_module_is_told_how_to_get_in():
    with pytest.raises(lw.InputError, match=r"torch\.export\.export"):
        lw.compile(nn.ReLU())


@pytest.mark.slow
@torch.no_grad()
def test_records_of_an_exported_program_serve_torch_compile(tmp_path, models):
    module, x = nn.Sequential(nn.Linear(32, 48), nn.GELU()), torch.randn(2, 5, 32)
    settings = {"records": tmp_path / "records.db", "threads": 1}
    lw.tune(export(module, (x,)), trials=4, **settings)
    assert_same(compile_whole(module, options=settings | {"require": "tuned"})(x), module(x))
    assert models[-1].kernels
