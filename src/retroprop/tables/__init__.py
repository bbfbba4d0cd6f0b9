"""A user's own table: reading it, preparing its columns, and the estimators."""
