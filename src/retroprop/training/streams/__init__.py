"""Rows that come as they are needed: from a source of fresh rows, a DataLoader or a Dataset."""
