"""The machinery under the kernels: building, launching, packed weights, replay and CUDA graphs."""
