"""The executor that runs bytecode in Python, for debugging."""
