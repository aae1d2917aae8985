"""Grouping operators into kernels, and turning each group into a ComputeDAG."""
