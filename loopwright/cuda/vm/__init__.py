"""Running a program whose kernels are on a GPU."""
