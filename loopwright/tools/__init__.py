"""Looking at a model: benchmarks, explanations, sample inputs and named workloads."""
