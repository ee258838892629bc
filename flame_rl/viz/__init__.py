"""Plots and videos of stored runs."""
