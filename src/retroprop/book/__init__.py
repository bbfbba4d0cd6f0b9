"""The book's data and experiments, one file a chapter."""
