"""Saving and loading, in one safetensors file."""
