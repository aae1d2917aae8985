"""A pass that breaks the graph is caught at once, and named."""

from dataclasses import replace

import pytest

from loopwright import graph as g
from loopwright.errors import InternalError
from loopwright.graph import ir, pipeline
from loopwright.graph.passes import rewrites
from tests.support.graph.running import nodes


def program(x):
    y = g.exp(x)
    return g.if_(g.sum(y) > 0, lambda: g.tanh(y), lambda: -y)


def keeping(module, rule):
    module.main.body = replace(module.main.body, nodes=tuple(rule(module.main.body.nodes)))


def drops_a_value(module):
    first = nodes(module, ir.Apply)[0]
    keeping(module, lambda body: [node for node in body if node is not first])


def drops_a_size(module):
    keeping(module, lambda body: [node for node in body if not isinstance(node, ir.Measure)])


def repeats_a_node(module):
    keeping(module, lambda body: [*body, body[-1]])


def leaks_from_a_branch(module):
    (branch,) = nodes(module, ir.If)
    branch.otherwise = replace(branch.otherwise, result=branch.then.result)


def changes_an_operand(module):
    nodes(module, ir.Apply)[0].args = (g.constant([1], "int32"),)


def changes_the_result(module):
    module.main.body = replace(module.main.body, result=g.constant(True))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drops_a_value, "uses <Apply .* not defined"),
        (drops_a_size, "uses n, which is not defined"),
        (repeats_a_node, "defined twice"),
        (leaks_from_a_branch, "not defined in its block"),
        (changes_an_operand, "does not fit its operands"),
        (changes_the_result, "returns bool"),
    ],
)
def test_the_pass_at_fault_is_named(monkeypatch, damage, message):
    def faulty_pass(module):
        damage(module)
        return replace(module)

    monkeypatch.setattr(rewrites, "REWRITES", (faulty_pass, *rewrites.REWRITES))
    with pytest.raises(InternalError, match=f"after faulty_pass, in function main: .*{message}"):
        pipeline.prepare(g.trace(program, g.TensorType(("n",))))
