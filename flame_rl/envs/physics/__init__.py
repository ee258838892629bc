"""The public `MujocoTask`, and what it is made of. Only its use imports MuJoCo."""
