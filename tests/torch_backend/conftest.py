import pytest


@pytest.fixture(autouse=True)
def fresh_dynamo():
    import torch

    from loopwright.torch_backend.regions import warn_once

    torch.compiler.reset()
    torch.manual_seed(0)
    warn_once.cache_clear()


@pytest.fixture
def left_to_pytorch(caplog, monkeypatch):
    """A function that lists the warnings so far, and each time that a region ran in PyTorch."""
    from loopwright.torch_backend.regions import CompiledRegion

    retreats, run = [], CompiledRegion._run_in_pytorch

    def noted(self, values):
        retreats.append("a region ran in PyTorch")
        return run(self, values)

    monkeypatch.setattr(CompiledRegion, "_run_in_pytorch", noted)
    return lambda: [r.message for r in caplog.records if r.name.startswith("loopwright")] + retreats


@pytest.fixture
def models(monkeypatch):
    """The models that the back end has compiled so far."""
    from loopwright.api import compiling

    made, compile_module = [], compiling.compile_module

    def noted(*arguments):
        made.append(compile_module(*arguments))
        return made[-1]

    monkeypatch.setattr(compiling, "compile_module", noted)
    return made
