"""The delta rule, compiled for one shape of network."""
