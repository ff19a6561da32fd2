"""Kernel generators: from one step of a graph to WGSL, with the conditions under which each route runs."""
