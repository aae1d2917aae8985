"""Bytecode, its compiler, executables, and the two executors."""
