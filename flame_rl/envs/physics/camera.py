"""Draws a task's first env, by default from a camera that follows its robot."""

from typing import Any

import mujoco
import numpy as np

from flame_rl.envs.physics.data import find
from flame_rl.envs.physics.simulation import Simulation
from flame_rl.spaces import Array

_HEIGHT, _WIDTH = 480, 640
_GRID_LINES = 12
"""On each side of the robot."""


class FollowingCamera:
    """It looks at the centre of mass of the first body that moves, with all that hangs on it.

    A floor of one colour would show no motion, so it gets a grid.
    """

    def __init__(self, simulation: Simulation, name: str | None) -> None:
        self._simulation, model = simulation, simulation.model
        self._named = None if name is None else find(model, "camera", name).id
        self._root = model.body_rootid[model.jnt_bodyid[0]] if model.njnt else 0
        self._view = mujoco.MjvCamera()
        self._view.azimuth, self._view.elevation, self._view.distance = 120, -20, 0
        size = model.vis.global_
        self._renderer = mujoco.Renderer(
            model, min(_HEIGHT, size.offheight), min(_WIDTH, size.offwidth)
        )

    def render(self) -> Array:
        model, data = self._simulation.snapshot(0)
        mujoco.mj_forward(model, data)
        centre = data.subtree_com[self._root]
        if not self._view.distance:
            ours = model.body_rootid[model.geom_bodyid] == self._root
            reach = np.linalg.norm(data.geom_xpos - centre, axis=1) + model.geom_rbound
            self._view.distance = 4.5 * reach[ours].max(initial=0) or model.stat.extent
        self._view.lookat[:] = centre
        scene, camera = self._renderer.scene, self._view
        if self._named is not None:
            camera = mujoco.MjvCamera()
            camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self._named
        # With the env's own model, whose sizes and colours may be expanded.
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, camera, everything, scene)
        if scene.nlight and not model.nlight:  # The headlight alone leaves it nearly black.
            scene.lights[0].ambient[:], scene.lights[0].diffuse[:] = 0.6, 0.8
        is_plain = (model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE) & (model.geom_matid < 0)
        for floor in np.flatnonzero(is_plain)[:1]:
            self._draw_grid(scene, centre, data.geom_xpos[floor, 2])
        return self._renderer.render()  # type: ignore[no-any-return]

    def close(self) -> None:
        self._renderer.close()

    def _draw_grid(self, scene: Any, centre: Array, height: float) -> None:
        gap = self._view.distance / 6
        middle = np.append(np.round(centre[:2] / gap) * gap, height + gap / 500)
        for along, across in np.eye(3)[[[0, 1], [1, 0]]] * gap:
            for step in range(-_GRID_LINES, _GRID_LINES + 1):
                line, kind = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_LINE
                grey = np.array([0.1, 0.1, 0.1, 1], np.float32)
                mujoco.mjv_initGeom(line, kind, np.zeros(3), np.zeros(3), np.eye(3).ravel(), grey)
                ends = (middle + step * across + side * _GRID_LINES * along for side in (-1, 1))
                mujoco.mjv_connector(line, kind, 1, *ends)
                scene.ngeom += 1
