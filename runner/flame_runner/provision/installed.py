"""What the running interpreter has installed."""

import json
from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement

from flame_runner.provision.requirements import name_of


def satisfies(lines: Iterable[str]) -> bool:
    """Whether this interpreter already meets every line of a requirements file."""
    try:
        wanted = [Requirement(line) for line in lines if not line.startswith("-")]
    except InvalidRequirement:
        return False  # A bare path or URL, or a mistake for uv to explain.
    return all(_meets(requirement, "", frozenset()) for requirement in wanted)


def versions() -> list[str]:
    """The versions for uv to prefer: each installed one, then the same less any local suffix.

    With only torch==2.13.0, uv would pass over a local 2.13.0+cpu for gigabytes of CUDA. With only
    the suffixed one, a node that cannot get it would take the newest release.
    """
    pins: dict[str, str] = {}
    for distribution in metadata.distributions():
        details = distribution.metadata
        if "Name" in details and "Version" in details:
            pins.setdefault(name_of(details["Name"]), details["Version"])
    return [
        f"{name}=={version}"
        for name, exact in sorted(pins.items())
        for version in dict.fromkeys([exact, exact.partition("+")[0]])
    ]


def _meets(requirement: Requirement, extra: str, above: frozenset[str]) -> bool:
    if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
        return True
    try:
        distribution = metadata.distribution(requirement.name)
    except metadata.PackageNotFoundError:
        return False
    if requirement.url:
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        vcs = origin.get("vcs_info", {})
        url = ("git+" if vcs else "") + origin.get("url", "")
        url += f"@{vcs['requested_revision']}" if "requested_revision" in vcs else ""
        if url.rstrip("/") != requirement.url.partition("#")[0].rstrip("/"):
            return False
    elif requirement.specifier and not requirement.specifier.contains(distribution.version, True):
        return False
    if not requirement.extras or str(requirement) in above:
        return True
    optional = [Requirement(line) for line in distribution.requires or () if "extra" in line]
    above |= {str(requirement)}
    return all(_meets(part, name, above) for name in requirement.extras for part in optional)
