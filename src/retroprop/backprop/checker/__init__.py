"""The gradient checker: a hand-written gradient against autograd against finite differences."""
