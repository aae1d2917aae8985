from types import SimpleNamespace

import pytest

import loopwright as lw


@pytest.fixture(scope="module")
def net():
    data, weight = lw.placeholder((1, 3, 224, 224)), lw.placeholder((64, 3, 7, 7))
    bias, scale, offset = (lw.placeholder((64, 1, 1)) for _ in range(3))
    pad = lw.compute(
        (1, 3, 230, 230),
        lambda n, c, y, x: lw.where(
            (y >= 3) & (y < 227) & (x >= 3) & (x < 227), data[n, c, y - 3, x - 3], 0
        ),
    )
    c, r, s = lw.reduce_axis(3), lw.reduce_axis(7), lw.reduce_axis(7)
    conv = lw.compute(
        (1, 64, 112, 112),
        lambda n, f, y, x: lw.sum(pad[n, c, y * 2 + r, x * 2 + s] * weight[f, c, r, s], [c, r, s]),
    )
    bias_add = lw.compute(conv.shape, lambda n, f, y, x: conv[n, f, y, x] + bias[f, 0, 0])
    bn_mul = lw.compute(conv.shape, lambda n, f, y, x: bias_add[n, f, y, x] * scale[f, 0, 0])
    bn_add = lw.compute(conv.shape, lambda n, f, y, x: bn_mul[n, f, y, x] + offset[f, 0, 0])
    relu = lw.compute(conv.shape, lambda *i: lw.maximum(bn_add[i], 0))
    access = lw.ComputeDAG([data, weight, bias, scale, offset, relu]).access
    return SimpleNamespace(**locals())


def which(net, question):
    return [tensor for tensor in net.access.topo_order if question(tensor)]


def test_flags(net):
    access = net.access
    assert which(net, lambda t: not access.is_injective(t)) == [net.conv]
    assert which(net, access.needs_multi_level_tiling) == [net.conv]
    assert which(net, access.is_strictly_inlineable) == [
        net.bias_add,
        net.bn_mul,
        net.bn_add,
        net.relu,
    ]
    assert which(net, access.is_output) == [net.relu]


def test_pairs(net):
    common, match = net.access.num_common_outer_iterators, net.access.elementwise_match
    assert (
        common(net.conv, net.bias_add),
        common(net.conv, net.relu),
        common(net.data, net.relu),
    ) == (4, 4, 1)
    assert common(net.relu, net.conv) == 0
    assert match(net.conv, net.relu) and not match(net.data, net.pad)


def test_neighbours_look_through_inlined_tensors(net):
    access, inlined = net.access, {net.pad, net.bias_add, net.bn_mul, net.bn_add}
    assert access.consumers(net.data, inlined=inlined) == {net.conv}
    assert access.consumers(net.conv, inlined=inlined) == {net.relu}
    assert access.producers(net.relu, inlined=inlined) == {
        net.conv,
        net.bias,
        net.scale,
        net.offset,
    }
    assert access.direct_producers(net.conv) == {net.pad, net.weight}
    assert (
        access.read_from[net.relu][net.bn_add]
        == access.read_by[net.bn_add][net.relu]
        == [net.relu.axes]
    )


def test_borderline_bodies():
    x, v, k = lw.placeholder((4, 4)), lw.placeholder((4,)), lw.reduce_axis(4)
    transposed = lw.compute((4, 4), lambda i, j: x[j, i])
    diagonal = lw.compute((4,), lambda i: x[i, i])
    costly = lw.compute((4, 4), lambda i, j: lw.exp(transposed[i, j]))
    outer = lw.compute((4, 4), lambda i, j: v[i] * diagonal[j])
    rows = lw.compute((4,), lambda i: lw.sum(x[i, k], k))
    access = lw.ComputeDAG([x, v, transposed, costly, outer, rows]).access
    for tensor in (transposed, diagonal, costly):
        assert access.is_injective(tensor) and not access.is_strictly_inlineable(tensor)
    assert access.needs_multi_level_tiling(outer) and not access.needs_multi_level_tiling(rows)
    assert access.is_output(transposed) and not access.elementwise_match(x, transposed)
