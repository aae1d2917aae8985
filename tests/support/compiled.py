"""Compiling graphs for tests."""

import loopwright as lw


def compiled(body, *types, **options):
    options = {"records": False, "threads": 1, **options}
    return lw.compile(lw.graph.trace(body, *types), **options)


def instructions(model, kind):
    return [i for function in model.program.functions for i in function.code if type(i) is kind]
