"""Turns the trained models of other libraries into policies."""
