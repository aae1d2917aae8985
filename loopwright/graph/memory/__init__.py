"""Where values live: on which device, for how long, and in which slot of the arena."""
