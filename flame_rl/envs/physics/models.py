"""Compiles a task's MJCF, says where any fault in it is, and carries the result to executors."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.parsers import expat

import numpy as np

from flame_rl.errors import InputError
from flame_sdk.internal import suggest

CONTACT_SENSOR = "flame contact force on {}"
_NET_FORCE, _FORCE_ONLY = 3, 2
"""A contact sensor's way to reduce, and the bit of the data that it gives."""
_TEXT = "the xml text"
_UNKNOWN_NAME = re.compile("unknown|not found|unrecognized name")


class Element(NamedTuple):
    """One tag of an MJCF file."""

    file: str
    line: int
    tag: str
    attributes: dict[str, str]


@dataclass
class ModelSource:
    """A model as a task names it. Its pickle holds the compiled model, with all of its assets.

    Attributes:
        folder: What a relative path, or the files that MJCF text names, are beside.
        contacts: The geoms and bodies that each get a contact sensor.
    """

    xml: str | os.PathLike[str]
    folder: str | None
    contacts: Sequence[str]
    _binary: bytes | None = field(default=None, compare=False, repr=False)
    _compiled: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.xml, str | os.PathLike):
            raise InputError(f"xml must be a file's name or MJCF text, not {self.xml!r:.60}.")
        self.contacts = (self.contacts,) if isinstance(self.contacts, str) else (*self.contacts,)

    def __eq__(self, other: object) -> bool:
        """The folder is another on each machine."""
        is_source = isinstance(other, ModelSource)
        return is_source and self._key() == other._key()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        self._binary = self._binary or _to_bytes(self.model())
        return vars(self) | {"_compiled": None}

    @property
    def text(self) -> str | None:
        """None if it is a file."""
        return self.xml if isinstance(self.xml, str) and self.xml.lstrip()[:1] == "<" else None

    @property
    def path(self) -> Path:
        """Beside the class, or failing that, from the working folder."""
        given = Path(self.xml).expanduser()
        beside = Path(self.folder or "") / given
        return given.absolute() if given.is_file() and not beside.is_file() else beside

    def model(self) -> Any:
        """The MjModel. It is shared, so only read it."""
        import mujoco

        if self._compiled is None and self._binary:
            assets = {"model.mjb": self._binary}
            self._compiled = mujoco.MjModel.from_binary_path("model.mjb", assets)
        elif self._compiled is None:
            self._compiled = self._compile()
        return self._compiled

    def _key(self) -> tuple[str, Sequence[str]]:
        return os.fspath(self.xml), self.contacts

    def _compile(self) -> Any:
        import mujoco

        if not self.text and not self.path.is_file():
            raise InputError(f"There is no model {self.path}. {_nearest_files(self.path)}")
        try:
            if self.text:
                spec = _spec_of_text(self.text, Path(self.folder or ""))
            else:
                spec = mujoco.MjSpec.from_file(str(self.path))
            for name in self.contacts:
                _add_contact_sensor(spec, name)
            return spec.compile()
        except InputError:
            raise
        except ValueError as error:
            raise self._explain(str(error)) from None

    def _explain(self, message: str) -> InputError:
        """MuJoCo names no file, and for an included one no line, so the element is looked for."""
        folder = Path(self.folder or "") if self.text else self.path.parent
        main = _TEXT if self.text else str(self.path)
        elements = list(_elements(main, self.text, folder))
        problem = re.sub(r"^(XML )?Error: ", "", message.strip().partition("\n")[0]).rstrip(".")
        quoted = "".join(re.findall(r"'([^']*)'", problem)[-1:])
        line = int("".join(re.findall(r"line (\d+)", message)[-1:]) or 0)
        tag = "".join(re.findall(r"Element '(\w+)'", message))
        name = "".join(re.findall(r"Element name '([^']*)'", message))

        def likeness(element: Element) -> int:
            words = [*element.attributes, *element.attributes.values(), element.tag]
            has_quoted = any(quoted == x or quoted.endswith(f"/{x}") for x in words if x)
            is_named = bool(name) and element.attributes.get("name") == name
            return 2 * has_quoted + 2 * is_named + 2 * (element.line == line) + (element.tag == tag)

        culprit = max(elements, key=likeness, default=None)
        if not culprit or not likeness(culprit):
            return InputError(f"In {main}: {problem}.")
        hint = ""
        if "opening file" in problem:
            hint = _nearest_files(_asset_path(culprit, elements, folder))
        elif quoted in culprit.attributes.values() and _UNKNOWN_NAME.search(problem):
            names = [x.attributes["name"] for x in elements if "name" in x.attributes]
            hint = suggest(quoted, names)
        place = f"{culprit.file}, line {culprit.line}, <{culprit.tag}>"
        return InputError(f"In {place}: {problem}. {hint}".strip())


def fingerprint(model: Any) -> bytes:
    """Of all that an MjModel holds."""
    return hashlib.sha256(_to_bytes(model)).digest()


def _to_bytes(model: Any) -> bytes:
    import mujoco

    buffer = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.tobytes()


def _spec_of_text(text: str, folder: Path) -> Any:
    """Its includes and assets are found from the folder."""
    import mujoco

    names = (
        x.attributes.get("file", "") for x in _elements(_TEXT, text, folder) if x.tag == "include"
    )
    included = {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    spec = mujoco.MjSpec.from_string(text, included)
    spec.modelfiledir = f"{folder}{os.sep}"
    return spec


def _add_contact_sensor(spec: Any, name: str) -> None:
    import mujoco

    kinds = {x.name: mujoco.mjtObj.mjOBJ_BODY for x in spec.bodies}
    kinds |= {x.name: mujoco.mjtObj.mjOBJ_GEOM for x in spec.geoms}
    kinds.pop("", None)
    if name not in kinds:
        raise InputError(f"For contacts, there is no geom or body {name!r}. {suggest(name, kinds)}")
    # Such a sensor gives the force of its object on its reference.
    sensor = spec.add_sensor(name=CONTACT_SENSOR.format(name), reftype=kinds[name], refname=name)
    sensor.type, sensor.intprm[:3] = mujoco.mjtSensor.mjSENS_CONTACT, (_FORCE_ONLY, _NET_FORCE, 1)


def _elements(file: str, text: str | None, folder: Path, depth: int = 0) -> Iterator[Element]:
    """Those of a file and of all that it includes. Raises InputError for what is not XML."""
    found: list[Element] = []
    parser = expat.ParserCreate()
    parser.StartElementHandler = lambda tag, attributes: found.append(
        Element(file, parser.CurrentLineNumber, tag, attributes)
    )
    try:
        parser.Parse(text or Path(file).read_bytes(), True)
    except expat.ExpatError as error:
        problem = expat.errors.messages[error.code]
        raise InputError(f"In {file}, line {error.lineno}: {problem}. Fix the XML.") from None
    for element in found:
        yield element
        if element.tag == "include" and depth < 16:
            places = (x / element.attributes.get("file", "") for x in (folder, Path(file).parent))
            if included := next((path for path in places if path.is_file()), None):
                yield from _elements(str(included), None, folder, depth + 1)


def _asset_path(element: Element, elements: Sequence[Element], folder: Path) -> Path:
    options = {k: v for x in elements if x.tag == "compiler" for k, v in x.attributes.items()}
    own = options.get("texturedir" if element.tag == "texture" else "meshdir")
    within = "" if element.tag == "include" else own or options.get("assetdir", "")
    return folder / within / element.attributes.get("file", "")


def _nearest_files(missing: Path) -> str:
    if not missing.parent.is_dir():
        return f"There is no folder {missing.parent}."
    names = sorted(path.name for path in missing.parent.iterdir() if path.is_file())
    return f"It was looked for in {missing.parent}. {suggest(missing.name, names)}"
