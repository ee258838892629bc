"""What is kept on disk: versioned, written atomically, and read without pickle."""
