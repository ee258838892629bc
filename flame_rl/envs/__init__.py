"""Envs, their spaces, and the engines that step many at once."""
