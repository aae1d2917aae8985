"""Building a graph from Python: scopes, operators, functions and control flow."""
