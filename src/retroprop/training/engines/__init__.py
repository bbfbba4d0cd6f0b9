"""Engines: each advances the one training loop by a stretch of updates."""
