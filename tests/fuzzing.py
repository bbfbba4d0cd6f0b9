"""The drawn tests' seed and length. `make fuzz` sets both."""

import os

SEED = int(os.environ.get("FUZZ_SEED", 0))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
