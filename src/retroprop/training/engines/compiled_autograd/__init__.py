"""Autograd's own graph, inside loops over epochs and batches that torch's compiler turns into C++."""
