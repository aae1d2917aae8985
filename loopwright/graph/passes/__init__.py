"""Passes from a module to a module: inlining, and the rewrites for speed."""
