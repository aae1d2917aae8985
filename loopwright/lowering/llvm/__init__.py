"""LLVM IR as text, and its compilation to object code."""
