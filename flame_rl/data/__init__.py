"""Experience as arrays: episodes, batches of them, and replay storage."""
