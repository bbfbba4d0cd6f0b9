"""Records: what a run measures along its way."""
