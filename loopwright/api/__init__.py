"""Tune, build, compile and load: the only place that wires the other layers together."""
