"""What only a learner needs of torch: actors, critics, recurrent layers and the optimizer."""
