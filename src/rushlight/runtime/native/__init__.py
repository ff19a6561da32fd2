"""Every use of the WebGPU libraries' private parts, and of the drivers beneath them."""
