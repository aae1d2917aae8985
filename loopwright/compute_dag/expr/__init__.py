"""Scalar expressions, and the algebra of indices."""
