"""The torch side of a policy: modules, distributions and the optimizer."""
