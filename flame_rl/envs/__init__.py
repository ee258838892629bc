"""Envs, and the engines that step many of them at once."""
