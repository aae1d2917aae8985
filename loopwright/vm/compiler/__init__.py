"""From a graph of kernel calls to bytecode and machine code."""
