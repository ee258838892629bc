"""`engine="device"`: envs, policy and steps are tensors in the learner's process."""
