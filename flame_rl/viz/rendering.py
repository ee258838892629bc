"""Finds a way for MuJoCo to draw on this machine, by trying each for real."""

import os
import subprocess
import sys

from flame_sdk.internal import describe_exit

RENDER_SECONDS = 60
INSTALL = "Run: apt install libegl1 libosmesa6"

_RENDER_A_FRAME = """
import mujoco
xml = '<mujoco><worldbody><light pos="0 0 3"/><geom size="1"/></worldbody></mujoco>'
model = mujoco.MjModel.from_xml_string(xml)
data = mujoco.MjData(model)
mujoco.mj_forward(model, data)
renderer = mujoco.Renderer(model, 32, 32)
renderer.update_scene(data)
frame = renderer.render()
renderer.close()
assert frame.min() < frame.max(), "the frame is blank"
"""


def backends() -> list[str]:
    """The values of MUJOCO_GL to try, the user's own first."""
    usual = ["cgl", "glfw"] if sys.platform == "darwin" else ["egl", "osmesa", "glfw"]
    return list(dict.fromkeys(filter(None, [os.environ.get("MUJOCO_GL"), *usual])))


def fault(backend: str) -> str | None:
    """Why MuJoCo draws no frame with this MUJOCO_GL, or None if it does.

    It tries in a new process: the choice is read once, at import, and a bad driver may crash.
    """
    variables = {name: value for name, value in os.environ.items() if name != "PYOPENGL_PLATFORM"}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _RENDER_A_FRAME],
            env=variables | {"MUJOCO_GL": backend},
            capture_output=True,
            errors="replace",
            timeout=RENDER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no frame within {RENDER_SECONDS} s"
    if done.returncode == 0:
        return None
    # Destructors that fail afterwards say nothing of the cause.
    lines = done.stderr.partition("Exception ignored")[0].strip().splitlines()
    return lines[-1][:120] if lines and done.returncode > 0 else describe_exit(done.returncode)
