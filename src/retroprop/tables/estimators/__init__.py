"""The scikit-learn estimators, from a table's columns to predictions."""
