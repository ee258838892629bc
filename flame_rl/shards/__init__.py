"""Shards: replicas of a learner, each of which collects and keeps its own steps."""
