"""Compiling, checking and timing candidates in processes that can be restarted."""
