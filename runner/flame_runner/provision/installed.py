"""What the running interpreter has installed, anywhere on its import path."""

import json
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from flame_runner.provision.references import name_of


def versions() -> list[str]:
    """The versions for uv to prefer: each installed one, then the same less any local suffix.

    With only torch==2.13.0, uv would pass over a local 2.13.0+cpu for gigabytes of CUDA. With only
    the suffixed one, a node that cannot get it would take the newest release.
    """
    return [
        f"{name}=={version}"
        for name, distribution in sorted(_distributions().items())
        for version in dict.fromkeys([distribution.version, distribution.version.partition("+")[0]])
    ]


def describe_in(folder: Path) -> None:
    """Writes a record of each package into a folder that uv can check requirements against.

    uv itself would see one site-packages, and miss system packages and PYTHONPATH. The records
    name only the requirements of extras: a clash among other packages is no reason for a rebuild.
    """
    for name, distribution in _distributions().items():
        details = distribution.metadata
        fields = [("Metadata-Version", "2.1"), ("Name", name), ("Version", details["Version"])]
        fields += [("Provides-Extra", extra) for extra in details.get_all("Provides-Extra") or ()]
        fields += [("Requires-Dist", x) for x in distribution.requires or () if "extra ==" in x]
        record = folder / f"{name.replace('-', '_')}-{details['Version']}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text("".join(f"{key}: {value}\n" for key, value in fields))
        for file in ("direct_url.json", "uv_cache.json"):
            if text := distribution.read_text(file):
                (record / file).write_text(text)


def installed_from(packages: Collection[Path]) -> list[str]:
    """The names of the packages that came from one of these local folders or archives."""
    urls = {path.as_uri() for package in packages for path in (package, package.resolve())}
    return [
        name
        for name, distribution in (_distributions() if urls else {}).items()
        if json.loads(distribution.read_text("direct_url.json") or "{}").get("url") in urls
    ]


def _distributions() -> dict[str, metadata.Distribution]:
    """By canonical name. Of two with one name, the one that would be imported."""
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions():
        details = distribution.metadata
        if "Name" in details and "Version" in details:
            found.setdefault(name_of(details["Name"]), distribution)
    return found
