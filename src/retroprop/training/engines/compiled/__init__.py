"""The compiled engine: it traces the step, and builds a kernel around the graphs."""
