"""Engines: each advances the one training loop by a chunk of updates."""
