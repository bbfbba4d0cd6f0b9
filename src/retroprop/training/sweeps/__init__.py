"""Many nets at once: the grid of members, its blocks, and running them."""
