"""The solved exercise in each style. A template is its solution without the answers."""
