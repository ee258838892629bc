"""Policies that act in NumPy, and the collectors that run them on executors."""
