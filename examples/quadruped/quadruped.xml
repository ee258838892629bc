<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast" iterations="4" ls_iterations="8"/>

  <default>
    <joint axis="0 1 0" damping="0.3" armature="0.01"/>
    <geom contype="0" conaffinity="0" rgba="0.9 0.5 0.15 1"/>
    <position kp="35" kv="0.6" forcerange="-25 25"/>
    <default class="abduction"><joint axis="1 0 0" range="-0.6 0.6"/></default>
    <default class="hip"><joint range="-0.6 2.2"/><geom size="0.04" mass="0.6"/></default>
    <default class="knee"><joint range="-2.7 -0.8"/></default>
    <default class="thigh"><geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.02" mass="0.9"/></default>
    <default class="calf"><geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.012" mass="0.2"/></default>
    <default class="foot"><geom pos="0 0 -0.2" size="0.022" mass="0.05" contype="1" priority="1"/></default>
  </default>

  <worldbody>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" rgba="0.8 0.85 0.9 1"/>
    <body name="trunk" pos="0 0 0.31">
      <freejoint/>
      <geom type="box" size="0.2 0.07 0.05" mass="5"/>
      <body name="fl_hip" pos="0.19 0.1 0">
        <joint name="fl_abduction" class="abduction"/>
        <geom class="hip"/>
        <body name="fl_thigh">
          <joint name="fl_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="fl_calf" pos="0 0 -0.2">
            <joint name="fl_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="fl_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="fr_hip" pos="0.19 -0.1 0">
        <joint name="fr_abduction" class="abduction"/>
        <geom class="hip"/>
        <body name="fr_thigh">
          <joint name="fr_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="fr_calf" pos="0 0 -0.2">
            <joint name="fr_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="fr_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rl_hip" pos="-0.19 0.1 0">
        <joint name="rl_abduction" class="abduction"/>
        <geom class="hip"/>
        <body name="rl_thigh">
          <joint name="rl_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="rl_calf" pos="0 0 -0.2">
            <joint name="rl_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="rl_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="rr_hip" pos="-0.19 -0.1 0">
        <joint name="rr_abduction" class="abduction"/>
        <geom class="hip"/>
        <body name="rr_thigh">
          <joint name="rr_hip" class="hip"/>
          <geom class="thigh"/>
          <body name="rr_calf" pos="0 0 -0.2">
            <joint name="rr_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="rr_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="fl_abduction"/><position joint="fl_hip"/><position joint="fl_knee"/>
    <position joint="fr_abduction"/><position joint="fr_hip"/><position joint="fr_knee"/>
    <position joint="rl_abduction"/><position joint="rl_hip"/><position joint="rl_knee"/>
    <position joint="rr_abduction"/><position joint="rr_hip"/><position joint="rr_knee"/>
  </actuator>

  <keyframe>
    <key name="standing" qpos="0 0 0.31  1 0 0 0  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6  0 0.8 -1.6"/>
  </keyframe>
</mujoco>
