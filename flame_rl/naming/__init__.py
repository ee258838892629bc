"""Code by name: import paths, and calls written as text."""
