"""Policies as executors and deployments run them: from raw observations to env actions."""
