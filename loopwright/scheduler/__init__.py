"""The search for fast schedules, and the choice among those that were recorded."""
