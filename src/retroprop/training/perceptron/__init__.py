"""What only a perceptron needs: its defaults, its near ties, random search, and whether a line separates its rows."""
