"""The operating system: child processes, locks, files and memory."""
