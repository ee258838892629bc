"""Past steps, kept in NumPy arrays for the algorithms that learn from them again."""
