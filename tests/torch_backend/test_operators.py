"""Each converter against eager PyTorch. Cases share a graph, which spares most of the tracing."""

import math

import pytest
import torch
from torch.nn import functional as F

from tests.support.pytorch import assert_same, compile_whole

aten = torch.ops.aten
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.5, 30.0, -30.0, math.inf, -math.inf, math.nan]

UNARY = """abs neg sign reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf sin cos tan
    asin acos atan sinh cosh tanh asinh acosh atanh floor ceil trunc round relu sigmoid isnan isinf
    isfinite logical_not square frac nan_to_num"""
ACTIVATIONS = """silu mish hardsigmoid hardswish leaky_relu elu selu celu softplus hardtanh relu6
    logsigmoid softsign hardshrink softshrink tanhshrink gelu"""


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def unary(x, finite):
    return (
        [getattr(torch, name)(x) for name in UNARY.split()],
        [getattr(F, name)(finite) for name in ACTIVATIONS.split()],
        F.gelu(finite, approximate="tanh"),
        F.softplus(x, 2.0, 3.0),
        F.prelu(finite, finite[2:3]),
        (x**2, x**3, x**0.5, x**-0.5, x**-1, 2**x, x**0),
        (x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=x.flip(0)), x.clamp(2, 1)),
        (torch.maximum(x, x.flip(0)), torch.minimum(x, x.flip(0)), torch.atan2(finite, x)),
    )


def promotion(f, i, u, b, h):
    wide = f.double()
    return (
        (i + 0.5, i / 2, i * f, u + 250, u - i, 3 - u, u * 1.5, i.sqrt(), f + wide[0], f + wide),
        (b + b.flip(0), b * b.flip(0), b + 1, ~b, b ^ b.flip(0), b & (i > 0), ~i, i | 5, i & u),
        (torch.add(f, i, alpha=3), torch.sub(i, u, alpha=2), torch.rsub(f, 1, alpha=0.5)),
        (i // 3, i // -3, i % 3, i % -3, i.fmod(3), i.div(3, rounding_mode="trunc"), i**2),
        (f // 0.7, f % 0.7, f.fmod(-0.7), f.div(0.7, rounding_mode="trunc"), i // u),
        (i > 1.5, i == f, u >= i, f <= 0.1, f != f.flip(0), b == 1, i < i[0], h > 0.1),
        (f.int(), i.to(torch.uint8), f.bool(), f.half(), i.float(), f.logical_and(i)),
        (h + h, h * 0.1, h.sigmoid(), h + f, h.sum(), h.softmax(0), i.floor(), i.sign()),
        (torch.where(b, f, 0), torch.where(b, i, 0.5), i.masked_fill(b, 7), f.lerp(f * 2, 0.3)),
        (b.sum(), u.sum(), b.cumsum(0), u.cumsum(0), b.any(), u.all(), b.amax(), i.prod()),
    )


def movement(x, y):
    written = x.clone()
    written[:, 1:3] = 2
    written[1, :, ::2] = y[:3]
    written[-1] += 1
    views = (
        (x.permute(2, 0, 1), x.mT, x[0].t(), x.reshape(-1, 6), x[:, None].squeeze(1), x[-1, 1:]),
        (x[:, ::2], x[..., -4:100], x[:, 9:], y.expand(2, -1), x.narrow(1, 1, 2), x.flatten(1)),
        (*x.split(4, 2), *x.split([1, 2, 3], -1), *x.chunk(2, 2), *x[0, :, :2].unbind(1)),
    )
    return (
        [view + 1 for group in views for view in group],
        written,
        (torch.cat([x, x.long(), torch.empty(0)], 1), torch.stack([y, y * 2], -1), x.flip(0, 2)),
        (x.repeat(2, 1, 2, 1), x.roll(2, -1), x.tril(), x.triu(1), x.repeat_interleave(2, 1)),
        [F.pad(x, (2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        (F.pad(x, (1, -1, 0, 2), value=3.0), F.glu(x), torch.full_like(x, 2), x.new_ones(2, 3)),
        (
            torch.arange(x.shape[0]),
            torch.arange(5, -3, -2),
            torch.arange(0.5, 2, 0.1),
            torch.eye(3),
        ),
        (torch.linspace(0, 1, 7), torch.tensor([1, 2]) + y[:2], torch.zeros(x.shape[1], 0)),
    )


def indexing(x, rows, columns):
    put, added, masked = x.clone(), x.clone(), x.clone()
    put[:, rows] = x[:, :2] * 2
    added.index_put_((rows[:1], rows), x[0, 0], accumulate=True)
    masked[x > 0] = -1
    spread = columns.abs()[None].expand(2, -1, -1)
    return (
        (x[rows], x[:, rows], x[..., columns], x[rows, :, columns], x[:, rows, columns]),
        (F.embedding(columns.abs(), x[0].T), x.index_select(1, rows), x.gather(2, spread)),
        (x.scatter(2, spread, 1.5), x.scatter(2, spread, -x), x.scatter_add(2, spread, x)),
        (put, added, masked, x.index_copy(1, rows, -x[:, :2]), x.index_add(1, rows, x[:, :2])),
    )


def reductions(x, masked):
    return (
        (x.sum(), x.sum((0, -1), keepdim=True), x.mean(1), x.mean(dtype=torch.float64), x.prod(-1)),
        (x.amax((1, 2)), x.min(), x.max(1), x.min(-1, True), x.argmax(), x.argmin(1, True)),
        (x.var(), x.var(1, correction=0), x.std((0, 2), keepdim=True), torch.var_mean(x, -1)),
        (x.norm(), x.norm(1, -1), x.norm(math.inf, 1), F.normalize(x, dim=-1), x.logsumexp(1)),
        (x.cumsum(1), x.cumprod(-1), x.topk(2), x.topk(1, 1, False), x.sort(1, True), x.argsort()),
        ((x > 0).any(1), (x > -1).all((0, 2)), x[0, 0, 0].sum(0), x[0, 0, 0].softmax(0)),
        (x.softmax(1), x.log_softmax(-1), masked.softmax(-1), aten._safe_softmax(masked, -1)),
    )


def layers(x, w, bias):
    image, nan = x.transpose(1, 2)[..., None], torch.full_like(bias, math.nan)
    scale = w[0]
    return (
        (F.linear(x, w, bias), F.linear(x[0], w), F.linear(x.transpose(0, 1), w, bias), x @ scale),
        (x @ x.mT, scale @ scale, torch.einsum("bik,bjk->bij", x, x), x.half() @ w.half().T),
        (torch.addmm(bias, x[0], w.T, beta=0.5, alpha=2), torch.addmm(nan, x[0], w.T, beta=0)),
        torch.baddbmm(x[..., :1], x, x.mT, alpha=0.5),
        (
            F.layer_norm(x, (6,), scale, w[1]),
            F.layer_norm(x, x.shape[1:]),
            F.rms_norm(x, (6,), scale),
        ),
        (F.group_norm(image, 2, scale, w[1]), F.instance_norm(image, weight=scale)),
        F.batch_norm(image, w[2], w[3].abs(), scale, w[1]),
        F.batch_norm(image, None, None, training=True),
    )


def attention(q, k, v, mask):
    attend, (k2, v2) = F.scaled_dot_product_attention, (k[:, :2], v[:, :2])
    return (
        (attend(q, k, v), attend(q, k, v, is_causal=True), attend(q, k, v, scale=0.3)),
        (attend(q, k, v, mask), attend(q, k, v, mask * 2.0), attend(q[0], k[0], v[0], mask)),
        (attend(q, k2, v2, enable_gqa=True), attend(q, k, v[..., :3], is_causal=True)),
        attend(q, k2.repeat_interleave(2, 1), v2.repeat_interleave(2, 1)),
    )


def sliding(x, w):
    return (
        (F.conv2d(x, w, w[:, 0, 0, 0], 2, 1), F.conv2d(x, w[:, :1], dilation=(2, 1), groups=4)),
        (F.conv2d(x, w[..., :2], padding="same"), F.conv1d(x[:, :, 0], w[:, :, 0], padding=2)),
        F.conv2d(x.contiguous(memory_format=torch.channels_last), w).relu(),
        F.conv_transpose2d(x, w[:, :2], None, 2, 1, 1, groups=2),
        F.conv3d(x[:, None], w[:, None, :2]),
        (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x[0], 2, ceil_mode=True)),
        (F.max_pool1d(x[0], 2, 1, dilation=2), F.max_pool3d(x, 2), F.avg_pool2d(x, 2)),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (4, 3))],
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (5, 13), mode="bilinear"),
        F.pixel_shuffle(x, 2),
    )


MASK = torch.tensor([[True, False, True, True, False], [False] * 5, [True] * 5])
CASES = {
    unary: (torch.tensor(SPECIAL), torch.tensor([*SPECIAL[:-3], 0.1, -7, 4])),
    promotion: (
        randn(5) * 3,
        torch.tensor([-7, -1, 0, 2, 9], dtype=torch.int32),
        torch.tensor([1, 2, 100, 200, 255], dtype=torch.uint8),
        MASK[0],
        randn(5, dtype=torch.float16),
    ),
    movement: (randn(3, 4, 6), randn(5)),
    indexing: (randn(3, 4, 6), torch.tensor([2, 0]), torch.tensor([[1, -2], [5, 0], [3, 4]])),
    reductions: (randn(3, 4, 6), torch.where(MASK, randn(3, 5), -math.inf)),
    layers: (randn(3, 4, 6), randn(5, 6), randn(5)),
    attention: (randn(2, 4, 3, 8), randn(2, 4, 5, 8), randn(2, 4, 5, 8).flip(-1), MASK),
    sliding: (randn(2, 4, 9, 10), randn(4, 4, 3, 3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_operators_agree_with_eager(function, left_to_pytorch):
    assert_same(compile_whole(function)(*CASES[function]), function(*CASES[function]))
    assert left_to_pytorch() == []


@pytest.mark.slow
@pytest.mark.parametrize("function", [indexing, layers], ids=lambda f: f.__name__)
def test_operators_with_dynamic_shapes(function, left_to_pytorch):
    compiled = compile_whole(function, dynamic=True)
    assert_same(compiled(*CASES[function]), function(*CASES[function]))
    assert left_to_pytorch() == []
