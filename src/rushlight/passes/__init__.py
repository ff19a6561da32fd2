"""Graph rewrites, one to a file. Each keeps the graph's meaning."""
