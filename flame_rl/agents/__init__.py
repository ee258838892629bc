"""Training with many agents: their policies, who plays whom, and where learners run."""
