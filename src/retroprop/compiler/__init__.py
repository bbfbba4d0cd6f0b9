"""Traces a function of tensors to a graph, and writes the graph as loops for a CPU or a GPU."""
