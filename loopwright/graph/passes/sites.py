"""Sites, the products that have narrower forms, and the passes that give them those forms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from loopwright.compute_dag import Expr
from loopwright.graph import ir
from loopwright.graph.ir import Block, Node
from loopwright.graph.ir.traversal import functions_of, nodes_in
from loopwright.graph.ir.types import TensorType
from loopwright.graph.passes.forms import forms_of
from loopwright.graph.passes.rewriter import Rewriter
from loopwright.graph.tracing import builder
from loopwright.graph.tracing.builder import Scope
from loopwright.graph.tracing.control import if_
from loopwright.plan import EXACT, Site

#: The extra input of a module that `with_switches` has made.
SWITCHES = "loopwright.forms"

_KINDS = {"matmul": "dense", "conv": "conv", "attention": "attention"}
_LONGEST_NAME = 200


def find_sites(module: ir.Module) -> dict[ir.Apply, Site]:
    """In the order in which they run. A site has the name that the model gives its node."""
    sites, seen = {}, Counter[str]()
    for function in functions_of(module):
        for node in nodes_in(function.body):
            if isinstance(node, ir.Apply) and forms_of(node):
                kind = _KINDS[node.op.name]
                name = node.name[-_LONGEST_NAME:].replace("#", "")
                # Carrying state replaces attentions, which must not renumber the other sites.
                name = f"{name}#{kind}" if name and kind == "attention" else name or kind
                seen[name] += 1
                name += f"#{seen[name]}" if seen[name] > 1 else ""
                weights = builder.array_of(node.args[1]) if kind != "attention" else None
                sites[node] = Site(name, kind, () if weights is None else weights.shape)
    return sites


def label(site: Site, form: str) -> str:
    """The name of the nodes, and so of the kernel calls, that compute a site in a form."""
    return f"{site.name} as {form}"


def with_forms(module: ir.Module, planned: Sequence[Site]) -> ir.Module:
    """Gives each site its planned form. A site that the plan does not know stays as it is."""
    forms = {(site.name, site.kind, site.weights): site.form for site in planned}
    chosen = {
        node: replace(site, form=forms.get((site.name, site.kind, site.weights), EXACT))
        for node, site in find_sites(module).items()
    }
    return _ApplyForms(module, chosen).run()


def with_switches(module: ir.Module, options: Mapping[ir.Apply, Sequence[str]]) -> ir.Module:
    """A module that holds all these forms, so that one compile serves to try any mixture of them.

    Its last input has a number for each site of `options`: the place of the form to run.
    """
    return _AddSwitches(module, options).run()


class _ApplyForms(Rewriter):
    def __init__(self, module: ir.Module, sites: Mapping[ir.Apply, Site]) -> None:
        super().__init__(module)
        self.sites = sites

    def visit(self, node: Node) -> Node | None:
        if not isinstance(node, ir.Apply) or node not in self.sites:
            return None
        return self.in_form(node, self.sites[node].form)

    def in_form(self, old: ir.Apply, name: str) -> Node:
        with builder.named(label(self.sites[old], name)):
            form = None if name == EXACT else forms_of(old).get(name)
            return form(old, list(map(self.new, old.args))) if form else self.copy(old)


class _AddSwitches(_ApplyForms):
    """The numbers pass through a state variable, which the body of any function can read."""

    def __init__(self, module: ir.Module, options: Mapping[ir.Apply, Sequence[str]]) -> None:
        super().__init__(module, find_sites(module))
        self.options = options
        self.places = {node: place for place, node in enumerate(options)}
        type_ = TensorType((len(options),), "int64")
        self.state = ir.State(SWITCHES, type_, np.zeros(len(options), "int64"))

    def copy_block(self, block: Block, scope: Scope) -> Block:
        copied = super().copy_block(block, scope)
        if block is not self.module.main.body:
            return copied
        given = ir.Parameter(type=self.state.type, name=SWITCHES, home=copied.home)
        stored = ir.Assign(args=(given,), state=self.state, home=copied.home)
        main = self.made[self.module.main]
        assert isinstance(main, ir.Function)
        main.signature += (given.type,)
        return replace(
            copied, parameters=(*copied.parameters, given), nodes=(stored, *copied.nodes)
        )

    def visit(self, node: Node) -> Node | None:
        if not isinstance(node, ir.Apply) or node not in self.options:
            return None
        scope, choice = builder.current(), builder.fresh_dim()
        numbers = scope.emit(ir.Fetch(type=self.state.type, state=self.state))
        scope.emit(ir.Read(args=(numbers,), dim=choice, position=self.places[node], sign=1))
        return self._from(node, choice, 0)

    def _from(self, old: ir.Apply, choice: Expr, place: int) -> Node:
        this = partial(self.in_form, old, self.options[old][place])
        if place + 1 == len(self.options[old]):
            return this()
        return if_(choice <= place, this, partial(self._from, old, choice, place + 1))
