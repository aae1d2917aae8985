"""The search: which kernel and schedules to measure next, and what the measurements say."""
