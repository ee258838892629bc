"""Each batched engine, stepped beside the real Gymnasium env."""

import gymnasium
import mujoco
import numpy as np
import pytest
from mpe2 import simple_spread_v4

import flame_rl
from flame_rl.envs import engines
from flame_rl.envs.engine import mujoco_untimed
from flame_rl.envs.engines.spread import SpreadEngine
from flame_rl.envs.spec import EnvSpec

BATCHED = [
    "CartPole-v1",
    *(f"{name}-v5" for name in ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid", "Swimmer")),
]
SPREAD = "mpe2.simple_spread_v4:parallel_env"


def open_engine(env, size=1, kwargs=None, **options):
    return engines.open_engine(EnvSpec(env, kwargs, **options), size, 0)


def compare_episodes(name, seeds, engine, choose):
    """Plays one episode in each slot and in its twin. Returns how each ended."""
    twins = [gymnasium.make(name) for _ in seeds]
    slots, endings = np.arange(len(seeds)), []
    observations, _ = engine.reset(slots, np.array(seeds))
    expected = [twin.reset(seed=seed)[0] for twin, seed in zip(twins, seeds, strict=True)]
    np.testing.assert_array_equal(observations, np.array(expected), strict=True)
    while len(slots):
        actions = np.array([choose(observation) for observation in observations])
        ours = engine.step(slots, actions)
        steps = [twins[slot].step(action)[:4] for slot, action in zip(slots, actions, strict=True)]
        expected, rewards, terminated, truncated = map(np.array, zip(*steps, strict=True))
        np.testing.assert_array_equal(ours.observations, expected, strict=True)
        np.testing.assert_allclose(ours.rewards, rewards, rtol=0, atol=1e-7)
        assert ours.terminated.tolist() == terminated.tolist()
        assert ours.truncated.tolist() == truncated.tolist()
        ended = terminated | truncated
        endings += ["terminated" if flag else "truncated" for flag in terminated[ended]]
        slots, observations = slots[~ended], ours.observations[~ended]
    return endings


@pytest.mark.parametrize("name", BATCHED)
def test_an_engine_plays_whole_episodes_as_gymnasium_does(name):
    never_falls = name in ("HalfCheetah-v5", "Swimmer-v5")
    size = 1 if never_falls else 4
    engine = open_engine(name, size)
    assert engine.kind != "gymnasium"
    space = engine.action_space
    space.seed(0)
    endings = []
    for first in (0, 100):  # The second round shows that a reset leaves nothing behind.
        seeds = list(range(first, first + size))
        endings += compare_episodes(name, seeds, engine, lambda _: space.sample())
    assert ("truncated" if never_falls else "terminated") in endings


@pytest.mark.parametrize("name", BATCHED[1:])
def test_a_lean_model_steps_as_gymnasiums_does_from_any_pose(name):
    """Random play leaves most pairs of geoms apart, so bodies are twisted and sunk in the floor."""
    env, rng, touched = gymnasium.make(name).unwrapped, np.random.default_rng(0), set()
    models = env.model, open_engine(name).batch.env.model
    theirs, ours = bodies = [mujoco.MjData(model) for model in models]
    for _ in range(400):
        pose = env.init_qpos + rng.uniform(-1, 1, env.model.nq) * rng.choice([0.1, 1, 3])
        control = rng.uniform(-1, 1, env.model.nu)
        for model, body in zip(models, bodies, strict=True):
            mujoco.mj_resetData(model, body)
            body.qpos, body.ctrl = pose, control
            mujoco.mj_step(model, body, 2)
        assert ours.contact.geom.tolist() == theirs.contact.geom.tolist()
        assert ours.qvel.tolist() == theirs.qvel.tolist()
        touched |= set(map(frozenset, theirs.contact.geom.tolist()))
    assert len(touched) >= models[1].npair


def test_a_balanced_pole_is_truncated_and_a_drifting_cart_terminates():
    engine = open_engine("CartPole-v1", 2)

    def balance(lean):
        return lambda x: int(np.dot(x, [0.1 * (not lean), 0.3 * (not lean), 4, 1]) > lean)

    assert compare_episodes("CartPole-v1", [0, 1], engine, balance(0)) == ["truncated"] * 2
    assert compare_episodes("CartPole-v1", [0, 1], engine, balance(0.3)) == ["terminated"] * 2


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
def test_collection_is_the_same_with_and_without_the_engine(name):
    batched, ordinary = (
        flame_rl.collect(name, episodes=20, workers=0, engine=engine)
        for engine in ("auto", "gymnasium")
    )
    for ours, theirs in zip(batched, ordinary, strict=True):
        np.testing.assert_array_equal(ours.observations, theirs.observations)
        np.testing.assert_allclose(ours.rewards, theirs.rewards, rtol=1e-9)


@pytest.mark.parametrize("cap", [0, 12])
def test_simple_spread_has_the_bits_of_mpes_own(cap):
    batched, ordinary = (
        flame_rl.collect(SPREAD, episodes=80, workers=0, engine=engine, max_episode_steps=cap)
        for engine in ("auto", "gymnasium")
    )
    for ours, theirs in zip(batched, ordinary, strict=True):
        np.testing.assert_array_equal(ours.observations, theirs.observations, strict=True)
        assert ours.rewards.tolist() == theirs.rewards.tolist()
        assert (ours.terminated, ours.truncated) == (theirs.terminated, theirs.truncated)
    nearest = [np.hypot(*episode.observations[:, 10:12].T).min() for episode in batched]
    assert sum(distance < 0.3 for distance in nearest) > 10  # Collisions are among them.


@pytest.mark.parametrize(
    ("how", "kind"),
    [
        ({}, "the simple_spread engine"),
        ({"engine": "gymnasium"}, "PettingZoo"),
        ({"env_kwargs": {"local_ratio": 0.1}}, "PettingZoo"),
    ],
)
def test_a_run_names_and_uses_the_engine_for_plain_simple_spread(how, kind, capsys, monkeypatch):
    steps, step = [], SpreadEngine.step
    monkeypatch.setattr(
        SpreadEngine, "step", lambda *arguments: steps.append(1) or step(*arguments)
    )
    flame_rl.train("ppo", SPREAD, iterations=1, episodes_per_iteration=4, workers=0, **how)
    assert kind in " ".join("".join(capsys.readouterr()).split())
    assert bool(steps) == (not how)


def test_a_call_on_simple_spread_reaches_real_envs(monkeypatch):
    def change(run, metrics, episodes):
        run.call_envs("set_curriculum_stage", 1)

    stages = []
    monkeypatch.setattr(simple_spread_v4.raw_env, "set_curriculum_stage", stages.append)
    how = {"envs": 4, "groups": 1, "episodes_per_iteration": 4, "callbacks": [change]}
    flame_rl.train("ppo", SPREAD, iterations=2, workers=0, quiet=True, **how)
    assert stages == [1] * (4 + 1)  # A new method is first tried on a spare env.


@pytest.mark.parametrize(
    ("env", "how"),
    [
        ("Hopper-v5", {"engine": "gymnasium"}),
        ("CartPole-v1", {"kwargs": {"sutton_barto_reward": True}}),
        ("CartPole-v1", {"info_keys": ("x_velocity",)}),
        ("InvertedPendulum-v5", {}),
        (lambda: gymnasium.make("CartPole-v1"), {}),
    ],
)
def test_what_an_engine_would_not_reproduce_takes_the_ordinary_path(env, how):
    assert open_engine(env, **how).kind == "gymnasium"


def test_an_id_registered_with_a_wrapper_or_arguments_takes_the_ordinary_path(monkeypatch):
    spec = gymnasium.spec("CartPole-v1")
    wrapper = gymnasium.wrappers.RecordEpisodeStatistics.wrapper_spec()
    for changes in ({"additional_wrappers": (wrapper,)}, {"kwargs": {"sutton_barto_reward": True}}):
        changed = type(spec)("Changed-v0", spec.entry_point, **changes)
        monkeypatch.setitem(gymnasium.registry, "Changed-v0", changed)
        assert open_engine("Changed-v0").kind == "gymnasium"


@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5"])
def test_a_new_gymnasium_keeps_its_engine_unless_its_env_steps_otherwise(name, monkeypatch):
    monkeypatch.setattr(gymnasium, "__version__", "1.40.0")
    assert open_engine(name).kind != "gymnasium"

    kind = type(gymnasium.make(name).unwrapped)
    step = kind.step

    def pays_more(env, action):
        observation, reward, *rest = step(env, action)
        return observation, reward + 1, *rest

    monkeypatch.setattr(kind, "step", pays_more)
    assert open_engine(name).kind == "gymnasium"
    assert "its reward differs at step 1" in str(flame_rl.check(name))


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match='"vector" or "device", not \'fast\''):
        flame_rl.VectorEnv("CartPole-v1", 1, engine="fast")


@pytest.mark.parametrize("engine", ["auto", "gymnasium"])
def test_loading_a_model_prints_nothing_and_writes_no_log(engine, tmp_path, capfd):
    open_engine("HalfCheetah-v5", 2, engine=engine)
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_mujocos_profiler_is_off_only_while_collecting():
    def seconds_profiled(env):
        env.reset(seed=0)
        env.step(env.action_space.sample())
        return env.unwrapped.data.timer[0].duration

    with gymnasium.make("Hopper-v5") as env:
        with mujoco_untimed():
            assert seconds_profiled(env) == 0
        assert seconds_profiled(env) > 0
