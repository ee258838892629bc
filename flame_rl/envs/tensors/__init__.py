"""Envs whose state is torch tensors, for `engine="device"`. Nothing else in `envs` needs torch."""
