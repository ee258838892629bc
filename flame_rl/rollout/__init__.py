"""The RolloutWorker that executors run, and its ways to collect episodes."""
