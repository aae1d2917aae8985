"""The stored forms of a compiled model: the `.lwx` file, and the export for C."""
