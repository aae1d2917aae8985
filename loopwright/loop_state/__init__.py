"""A schedule as data: stages, loops, the attach map and checked steps."""
