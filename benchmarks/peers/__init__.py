"""Other runtimes, timed on the same workloads."""
