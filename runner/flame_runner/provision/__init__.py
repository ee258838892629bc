"""Gives executors their code and packages."""
