"""Each formula once, in torch operations, with its hand-derived derivative beside it."""
