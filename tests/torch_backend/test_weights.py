"""However the weights change, the next call answers from the new ones."""

import copy
import gc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from loopwright.torch_backend import regions
from tests.support.pytorch import assert_same, compile_whole

X = torch.linspace(-1, 1, 24).reshape(3, 8)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()).eval()


@torch.no_grad()
def check(compiled, module, x=X):
    assert_same(compiled(x), module(x))


def is_frozen(model):
    return len(model.inputs) == 1


def step(optimiser, **settings):
    def change(module):
        module(X).sum().backward()
        optimiser(module.parameters(), lr=0.1, **settings).step()

    return change


@torch.no_grad()
def in_place(module):
    module[0].weight.mul_(2)


def through_numpy(module):
    module[0].weight.detach().numpy()[3, 5] += 1


def through_dlpack(module):
    np.from_dlpack(module[0].weight.detach())[3, 5] += 1


def by_a_training_call(module):
    module.train()(X)
    module.eval()


CHANGES = {
    "in place": in_place,
    "one element of .data": lambda m: m[0].weight.data[3, 5].add_(1),
    ".data =": lambda m: setattr(m[0].weight, "data", torch.randn(8, 8)),
    "a new parameter": lambda m: setattr(m[0], "bias", nn.Parameter(torch.randn(8))),
    "load_state_dict": lambda m: m.load_state_dict(network().state_dict()),
    "assigning a state_dict": lambda m: m.load_state_dict(network().state_dict(), assign=True),
    "a buffer": lambda m: m[1].running_mean.data.add_(1),
    "running statistics": by_a_training_call,
    "SGD": step(torch.optim.SGD),
    "fused Adam": step(torch.optim.Adam, fused=True),
    "NumPy": through_numpy,
    "DLPack": through_dlpack,
}


def test_every_kind_of_change_is_seen(models, monkeypatch, left_to_pytorch):
    monkeypatch.setattr(regions, "MAX_WASTED", 100)
    compiled = compile_whole(module := network())
    check(compiled, module)
    for count, (name, change) in enumerate(CHANGES.items(), 2):
        change(module)
        check(compiled, module)
        assert len(models) == count and is_frozen(models[-1]), name
    assert left_to_pytorch() == []


def test_weights_that_were_only_looked_at_are_not_compiled_again(models):
    compiled = compile_whole(module := network())
    check(compiled, module)
    module[0].weight.data_ptr()
    module[0].bias.detach().numpy()
    module.load_state_dict(copy.deepcopy(module.state_dict()))
    check(compiled, module)
    assert len(models) == 1


def test_instances_of_a_class_keep_their_own_weights(models):
    modules = [network() for _ in range(3)]
    for module in modules * 2:
        check(compile_whole(module), module)
    assert len(models) == 3 and all(map(is_frozen, models))
    modules[0][0].weight.data = modules[1][0].weight.data  # which is being watched already
    check(compile_whole(modules[0]), modules[0])


@pytest.mark.slow
def test_a_new_instance_at_the_address_of_a_dead_one():
    for _ in range(5):
        check(compile_whole(module := network()), module)
        del module
        gc.collect(0)


def test_a_change_is_seen_by_every_graph_that_shares_the_weight():
    compiled = compile_whole(module := network(), dynamic=False)
    for _ in range(2):
        check(compiled, module, X)
        check(compiled, module, X[:2])
        module[0].weight.data.neg_()


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        compiled = compile_whole(module := network())
        check(compiled, module)
        module[0].weight.mul_(3)
        check(compiled, module)


def test_weights_that_keep_changing_are_frozen_again_only_when_they_rest(models):
    compiled = compile_whole(module := network())
    for _ in range(10):
        module[0].weight.data.add_(0.1)
        check(compiled, module)
    assert list(map(is_frozen, models)) == [True, True, False]
    for _ in range(regions.WORTHWHILE_CALLS):
        check(compiled, module)
    assert list(map(is_frozen, models)) == [True, True, False, True]


@pytest.mark.parametrize("sharing", ["from_numpy", "numpy", "dlpack", "process", "checkpoint"])
@pytest.mark.slow
def test_weights_in_shared_memory_are_read_on_each_call(sharing, tmp_path, left_to_pytorch):
    module = network()
    if sharing == "checkpoint":
        save_file(module.state_dict(), tmp_path / "weights")
        module.load_state_dict(load_file(tmp_path / "weights"), assign=True)
    if sharing == "process":
        module[0].weight.share_memory_()
    if sharing == "from_numpy":
        module[0].weight.data = torch.from_numpy(array := np.ones((8, 8), np.float32))
    elif sharing == "dlpack":
        array = np.from_dlpack(module[0].weight.detach())
    else:
        array = module[0].weight.detach().numpy()
    compiled = compile_whole(module)
    check(compiled, module)
    array[2] = -0.5
    assert module[0].weight[2, 0] == -0.5
    check(compiled, module)
    assert ["share memory" in message for message in left_to_pytorch()] == [True]


@pytest.mark.parametrize("loader", ["safetensors", "torch", "mapped"])
@pytest.mark.slow
def test_weights_from_a_checkpoint_are_frozen(loader, tmp_path, models):
    module, path = network(), tmp_path / "weights"
    (save_file if loader == "safetensors" else torch.save)(module.state_dict(), path)
    state = (
        load_file(path) if loader == "safetensors" else torch.load(path, mmap=loader == "mapped")
    )
    module.load_state_dict(state, assign=True)
    compiled, with_history = compile_whole(module), module(X.clone().requires_grad_())
    check(compiled, module)
    with_history.sum().backward()
    state["0.weight"].fill_(0.25)
    assert module[0].weight[0, 0] == 0.25
    check(compiled, module)
    assert list(map(is_frozen, models)) == [True, True]
