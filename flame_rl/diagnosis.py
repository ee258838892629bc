"""Checks each node."""
