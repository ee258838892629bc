"""flame cache"""

import time
from typing import Annotated

import typer

app = typer.Typer(
    help="Show or remove cached environments.", no_args_is_help=True, rich_markup_mode=None
)


@app.command("list")
def list_entries() -> None:
    """Show what is cached."""
    from flame_runner.provision import cache, inventory

    entries = inventory.entries()
    print(f"{cache.cache_folder()} holds {'these:' if entries else 'nothing.'}")
    for entry in entries:
        used = "in use" if entry.in_use else time.strftime("%Y-%m-%d", time.localtime(entry.used))
        name = f"{entry.path.parent.name}/{entry.path.name}"
        print(f"  {name:<30} {entry.size / 2**20:8.1f} MB  {used:<10}  {entry.about}")


@app.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Keep what was used this recently.")] = 0,
) -> None:
    """Remove the environments that are not in use. Files that tasks wrote are kept."""
    from flame_runner.provision import inventory

    removed, busy = inventory.prune(days)
    size = sum(entry.size for entry in removed) / 2**20
    print(f"Removed {len(removed)} ({size:,.1f} MB), and kept {len(busy)} in use.")
