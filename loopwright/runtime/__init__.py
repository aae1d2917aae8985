"""Running machine code: loading it, its buffers, and the thread pool."""
