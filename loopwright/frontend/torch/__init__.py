"""PyTorch's ATen graphs as graph modules. Importing this package imports torch."""
