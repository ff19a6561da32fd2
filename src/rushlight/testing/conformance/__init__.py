"""ExecuTorch's own backend test suite, run on a device."""
