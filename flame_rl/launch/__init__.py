"""Sets a run up, to train it or to check it; and checks the machines that it would use."""
