"""Experience: one episode at a time, or many as columns."""
