"""A compiled module does what the eager one does: gradients, mutation, aliasing and randomness."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

from tests.support.pytorch import assert_same, compile_whole

X = torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.mark.slow
def test_the_back_end_needs_no_import_and_no_compiler(tmp_path):
    program = """
import sys, torch
got = torch.compile(lambda x: x.relu() + 1, backend="loopwright")(torch.tensor([-1.0, 2.0]))
assert got.tolist() == [1, 3] and "loopwright.vm.model" in sys.modules
"""
    bare = os.environ | {"PATH": str(tmp_path), "CXX": "none", "CC": "none"}
    subprocess.run([sys.executable, "-c", program], check=True, env=bare, timeout=200)


def test_gradients_flow_and_one_warning_says_how_to_be_fast(left_to_pytorch, models):
    module = nn.Sequential(nn.Linear(8, 4), nn.Tanh())
    compiled, gradients = compile_whole(module), []
    for function in (module, compiled):
        x = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        gradients.append((slope, *torch.autograd.grad(slope.square().sum(), module.parameters())))
    assert_same(*gradients)
    assert compiled(X).requires_grad and not models
    assert ["torch.no_grad()" in message for message in left_to_pytorch()] == [True]
    with torch.no_grad():
        assert_same(compiled(X), module(X))
    assert len(models) == 1


def test_a_gradient_that_flows_only_through_a_write():
    def write(target, x):
        target[0] = x

    target, x = torch.zeros(2, 3), torch.ones(3, requires_grad=True)
    compile_whole(write)(target, x)
    (target * 5).sum().backward()
    assert x.grad.tolist() == [5, 5, 5]


@pytest.mark.slow
def test_tangents_flow():
    compiled = compile_whole(lambda x: x.sin() * 2)
    compiled(X)
    with forward_ad.dual_level():
        result = compiled(forward_ad.make_dual(X, torch.ones_like(X)))
        assert_same(forward_ad.unpack_dual(result).tangent, X.cos() * 2)


def test_a_module_that_needs_no_gradient_is_compiled_in_grad_mode(models):
    module = nn.Linear(8, 2).requires_grad_(False)
    assert_same(compile_whole(module)(X), module(X))
    assert len(models) == 1


def test_writes_to_inputs_and_aliases_between_results(left_to_pytorch):
    def function(x, y):
        x[1:].mul_(2)
        y.add_(x[0])
        z = x + 1
        return x[0], z, z.T, x + 1, y.clone()

    ours, theirs = [(X.clone(), X[0].clone()) for _ in range(2)]
    results = compile_whole(function)(*ours), function(*theirs)
    assert_same(*results)
    for each in results:
        for place, tensor in enumerate(each):
            tensor.add_(place + 1)
    assert_same((results[0], ours), (results[1], theirs))
    assert left_to_pytorch() == []


def test_results_have_the_strides_of_eager_mode(left_to_pytorch):
    def function(image):
        y = image * 2
        return y, y.permute(0, 2, 3, 1).view(-1), y.as_strided((4, 3), (5, 2), 1) + 1

    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    got, wanted = compile_whole(function)(image), function(image)
    assert_same(got, wanted)
    assert [t.stride() for t in got] == [t.stride() for t in wanted]
    assert image.untyped_storage().resizable()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        y = F.dropout(self.norm(self.linear(x)), 0.5, self.training)
        self.total += y.mean(0)
        return y + self.total + torch.rand_like(y) * torch.randn(8)


@torch.no_grad()
@pytest.mark.slow
def test_training_mode_buffers_and_random_numbers():
    module = Counting()
    compiled = compile_whole(twin := copy.deepcopy(module))
    for seed, training in enumerate((True, False, True, False)):
        results = []
        for function in (compiled, module):
            torch.manual_seed(seed)
            results.append((function.train(training)(X), torch.rand(1)))
        assert_same(*results)
        assert_same(twin.state_dict(), module.state_dict())


def test_what_has_no_converter_runs_in_pytorch_with_one_warning(left_to_pytorch, models):
    def function(x):
        first = (x * 2).lgamma()
        return (first + x.exp()).lgamma().tanh(), x.bfloat16().cos()

    compiled = compile_whole(function)
    for _ in range(2):
        assert_same(compiled(X), function(X))
    assert len(models) == 3
    assert [message.partition("PyTorch. ")[2] for message in left_to_pytorch()] == [
        "aten.lgamma.default: there is no converter for it",
        "aten._to_copy.default: a tensor is torch.bfloat16",
        "aten.cos.default: a tensor is torch.bfloat16",
    ]


@pytest.mark.slow
def test_sizes_and_numbers_that_depend_on_data():
    def function(x):
        kept = (x * 2)[x > 0]
        return kept.exp().sum() * x.max().item(), torch.ones(kept.shape[0]) + 1, x + 1

    compiled = compile_whole(function)
    for x in (X, X + 0.5):
        assert_same(compiled(x), function(x))


def test_one_model_serves_every_size_and_number(left_to_pytorch, models):
    def function(x, count):
        half = x.shape[1] // 2
        return x[:, :half].reshape(-1) * count / x.shape[0] ** 0.5, x.shape[1] + 1

    compiled = compile_whole(function, dynamic=True)
    for rows, columns, count in ((3, 8, 5), (7, 5, -4), (2, 33, 9)):
        x = torch.randn(rows, columns)
        assert_same(compiled(x, count), function(x, count))
    assert len(models) == 1 and left_to_pytorch() == []


def test_errors_are_those_of_eager_mode():
    lookup, divide = compile_whole(F.embedding), compile_whole(lambda a, b: a // b)
    for index in (3, -1):
        with pytest.raises(IndexError):
            lookup(torch.tensor([0, index]), X)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        divide(torch.tensor([1, 2]), torch.tensor([1, 0]))


@pytest.mark.slow
def test_threads_share_a_compiled_module():
    module = nn.Linear(8, 8).requires_grad_(False)
    (compiled := compile_whole(module))(X)
    inputs = [X + shift for shift in range(32)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compiled, inputs)), list(map(module, inputs)))


def test_options_reach_the_compiler(models):
    compile_whole(lambda x: x + 1, options={"threads": 1, "records": False})(X)
    assert models[0].threads == 1
    with pytest.raises(Exception, match="no option 'record'; did you mean 'records'"):
        compile_whole(lambda x: x + 2, options={"record": "a.db"})(X)
