"""Rushlight runs PyTorch models on any GPU through WebGPU."""

from rushlight.api.device import Device
from rushlight.api.load import load
from rushlight.api.program import Method, Program
from rushlight.core.errors import Error

__all__ = ["Device", "Error", "Method", "Program", "load"]
