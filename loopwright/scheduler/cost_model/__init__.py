"""Predicting a schedule's speed from its features."""
