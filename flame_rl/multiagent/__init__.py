"""Training many agents: their policies, who plays whom, and learners on executors."""
