"""flame doctor"""

import typer

from flame_rl.cli.options import Address, Backend


def doctor(backend: Backend = None, address: Address = None) -> None:
    """Check that each node can run functions and episodes, and say how to fix what cannot."""
    from flame_rl.launch import diagnosis

    healthy = True
    for node, findings in diagnosis.examine(backend, address).items():
        print(node)
        for finding in findings:
            print(f"  {finding.verdict:<5} {finding.subject:<13} {finding.detail}")
            if finding.remedy:
                print(f"{'':22}{finding.remedy}")
            healthy &= finding.verdict != "FAIL"
    raise typer.Exit(0 if healthy else 1)
