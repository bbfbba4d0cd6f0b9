"""The public functions: they check input and attach the reports."""
