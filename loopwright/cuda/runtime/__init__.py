"""Running PTX on an NVIDIA GPU, through its driver alone."""
