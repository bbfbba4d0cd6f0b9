"""The two ways to a gradient, and the checker that compares them."""
