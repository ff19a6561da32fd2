"""The native executor: runs a plan on a WebGPU device."""
