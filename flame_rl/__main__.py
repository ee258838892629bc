"""`python -m flame_rl` is the `flame` command."""

from flame_rl.cli import main

main()
