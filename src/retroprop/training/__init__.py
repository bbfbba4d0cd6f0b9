"""The training loop, its engines, and the record of a run."""
