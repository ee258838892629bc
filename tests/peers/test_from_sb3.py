"""Stable-Baselines3's own models, converted. .ci/release installs it."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import flame_rl
from flame_rl import InputError, from_sb3
from flame_rl.nn.critics import TwinCritics
from flame_rl.spaces import trees
from flame_rl.storage import checkpoints
from flame_rl.training.attributes import from_state
from recording import train

sb3 = pytest.importorskip("stable_baselines3")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
layers = pytest.importorskip("stable_baselines3.common.torch_layers")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STEPS, EPISODE = 1000, 10
FLOATS = {"tensor(float)": np.float32, "tensor(double)": np.float64}
VECTOR = spaces.Box(-np.inf, np.inf, (5,), np.float64)
IMAGE = spaces.Box(0, 255, (40, 44, 3), np.uint8)
GREY = spaces.Box(0, 255, (36, 40, 1), np.uint8)
PLANES = spaces.Box(0, 255, (2, 36, 40), np.uint8)
TORQUES = spaces.Box(np.float32([-2, 0, -0.4]), np.float32([2, 3, 0.1]))
MIXED = {
    "wrist": IMAGE,
    "joints": VECTOR,
    "gear": spaces.Discrete(3),
    "depth": GREY,
    "goal": spaces.Box(-3, 9, (2, 2)),
    "switches": spaces.MultiBinary(2),
    "dials": spaces.MultiDiscrete([2, 4]),
}


class Noise(gymnasium.Env):
    """Gives observations at random, in episodes of EPISODE steps."""

    def __init__(self, seen, actions):
        self.observation_space = spaces.Dict(list(seen.items())) if type(seen) is dict else seen
        self.action_space = actions
        self.own = seen  # A VecNormalize overwrites the images in observation_space.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(np.sum(action)), False, self.steps == EPISODE, {}

    def observe(self):
        def draw(space):
            if space == VECTOR:
                return self.np_random.normal([0, 1, -5, 20, 0], [1, 0.1, 3, 10, 0.01])
            space.seed(int(self.np_random.integers(2**31)))
            return space.sample()

        return trees.tree_map(draw, self.own)


def noise(seen, actions):
    return lambda: Noise(seen, actions)


def normalize(**options):
    return lambda env: vec_env.VecNormalize(env, **options)


def forget_first_statistics(normalizer):
    normalizer.obs_rms.count = 0
    return normalizer


def stack(frames, **options):
    return lambda env: vec_env.VecFrameStack(env, frames, **options)


def build(algorithm, make, wrappers=(), policy=None, network=None, **options):
    """A model whose weights and statistics are far from their first values."""
    env = vec_env.DummyVecEnv([make])
    for wrapper in wrappers:
        env = wrapper(env)
    if policy is None:
        policy = "MultiInputPolicy" if type(env.observation_space) is spaces.Dict else "MlpPolicy"
    if algorithm not in ("PPO", "A2C"):
        options["buffer_size"] = 100
    network = {"net_arch": [24, 16]} | (network or {})
    model = getattr(sb3, algorithm)(policy, env, policy_kwargs=network, seed=0, **options)
    with torch.no_grad():
        for module in model.policy.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
                nn.init.normal_(module.bias, std=0.1)
        if hasattr(model.policy, "log_std"):
            model.policy.log_std.normal_(-1, 0.3)
    model.get_env().reset()
    for _ in range(50):
        model.get_env().step(np.array([model.action_space.sample()]))
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
    return model


def play(model, steps=STEPS):
    """The env's raw observations, and what the model's own wrappers made of them."""
    env = model.get_env()
    inner, raw, seen = env.unwrapped, [], [env.reset()]
    for _ in range(steps):
        raw.append(trees.copy(inner._obs_from_buf()))
        seen[-1] = trees.copy(dict(seen[-1]) if isinstance(seen[-1], dict) else seen[-1])
        seen.append(env.step(np.array([model.action_space.sample()]))[0])
    raw = [dict(x) if isinstance(x, dict) else x for x in raw]
    return trees.concatenate(raw), trees.concatenate(seen[:-1])


def by_step(raw):
    """The episodes side by side: for each step, a row for each."""
    return [trees.take(raw, slice(step, None, EPISODE)) for step in range(EPISODE)]


def in_order(actions):
    return np.stack(actions, axis=1).reshape(-1, *actions[0].shape[1:])


def actions_of(policy, raw):
    policy.reset()
    return in_order([policy.act_batch(step, deterministic=True) for step in by_step(raw)])


def onnx_actions_of(policy, raw):
    flame_rl.to_onnx(policy, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    ends = {end.name: end for end in session.get_inputs()}
    state, actions = {}, []
    if "policy_state" in ends:
        size = ends["policy_state"].shape[1]
        state["policy_state"] = np.zeros((STEPS // EPISODE, size), np.float32)
    for step in by_step(raw):
        inputs = (step if isinstance(step, dict) else {"observation": step}) | state
        inputs = {k: x.astype(FLOATS.get(ends[k].type, x.dtype)) for k, x in inputs.items()}
        action, *rest = session.run(None, inputs)
        state = dict(zip(state, rest, strict=True))
        actions.append(action)
    return in_order(actions)


def assert_same_actions(model, policy):
    raw, seen = play(model)
    expected = model.predict(seen, deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    for actions in (actions_of, onnx_actions_of):
        np.testing.assert_allclose(actions(policy, raw), expected, rtol=0, atol=1e-5)


KINDS = {
    "mlp": (VECTOR, "MlpPolicy", [normalize(clip_obs=2.0, epsilon=1e-3)]),
    "cnn": (IMAGE, "CnnPolicy", []),
    "dict": (MIXED, "MultiInputPolicy", [normalize(norm_obs_keys=["joints"])]),
}


def of_kind(algorithm, kind):
    seen, policy, wrappers = KINDS[kind]
    make = noise(seen, spaces.Discrete(12) if algorithm == "DQN" else TORQUES)
    model = build(algorithm, make, wrappers, policy)
    if algorithm == "DQN":  # So that no one action is always the best.
        values = model.q_net(model.policy.obs_to_tensor(play(model, 50)[1])[0])
        model.q_net.q_net[-1].bias.data -= values.mean(dim=0).detach()
    return model, make


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algorithm", ["PPO", "A2C", "SAC", "TD3", "DQN"])
def test_it_gives_the_models_actions(algorithm, kind):
    model, _ = of_kind(algorithm, kind)
    flame_rl.save_policy(from_sb3(model), "policy.safetensors")
    assert_same_actions(model, flame_rl.load_policy("policy.safetensors"))


BOXES = {"wrist": IMAGE, "joints": VECTOR, "depth": GREY}
NORMALIZED = {"wrappers": [normalize(), forget_first_statistics]}
UNSCALED = {"normalize_images": False}
CASES = {
    "ddpg": ("DDPG", VECTOR, TORQUES, {}),
    "discrete": ("PPO", spaces.Discrete(9), spaces.Discrete(4), {}),
    "multi-discrete": ("PPO", spaces.MultiDiscrete([3, 5]), spaces.MultiDiscrete([2, 4]), {}),
    "multi-binary": ("A2C", spaces.MultiBinary(6), spaces.MultiBinary(3), {}),
    "far bounds": ("PPO", VECTOR, spaces.Box(np.float32([0, -1]), np.float32([1e4, 3])), {}),
    "table of actions": ("PPO", VECTOR, spaces.Box(-2, 1, (2, 2)), {}),
    "pi and vf": (
        *("PPO", VECTOR, TORQUES),
        {"network": {"net_arch": {"pi": [7], "vf": [9, 9]}, "activation_fn": nn.ELU}},
    ),
    "linear sac": ("SAC", {"b": TORQUES, "a": GREY}, TORQUES, {"network": {"net_arch": []}}),
    "own extractors": (
        *("PPO", IMAGE, TORQUES),
        {"policy": "CnnPolicy", "network": {"share_features_extractor": False}},
    ),
    "flattened image": ("PPO", spaces.Box(0, 255, (7, 7, 3), np.uint8), TORQUES, {}),
    "float image": (
        *("PPO", spaces.Box(-1, 2, (2, 36, 36)), TORQUES),
        {"policy": "CnnPolicy", "network": UNSCALED},
    ),
    "normalized image": (
        *("PPO", PLANES, TORQUES),
        {"policy": "CnnPolicy", "network": UNSCALED, "wrappers": [normalize()]},
    ),
    "normalized dict": ("PPO", {"a": GREY, "b": VECTOR}, TORQUES, {"wrappers": [normalize()]}),
    "normalized, stacked": ("PPO", VECTOR, TORQUES, {"wrappers": [normalize(), stack(3)]}),
    "stacked, normalized": ("SAC", VECTOR, TORQUES, {"wrappers": [stack(3), normalize()]}),
    "stacked grey": ("PPO", GREY, TORQUES, {"policy": "CnnPolicy", "wrappers": [stack(4)]}),
    "stacked dict": ("PPO", BOXES, TORQUES, {"wrappers": [vec_env.VecMonitor, stack(2)]}),
    "nearly constant": ("PPO", spaces.Box(9, 9.01, (3,), float), TORQUES, NORMALIZED),
    "only rewards": ("PPO", TORQUES, TORQUES, {"wrappers": [normalize(norm_obs=False)]}),
    "gsde ppo": ("PPO", VECTOR, TORQUES, {"use_sde": True}),
    "gsde ppo, squashed": (
        *("PPO", VECTOR, TORQUES),
        {"use_sde": True, "network": {"squash_output": True}},
    ),
    "gsde sac": ("SAC", VECTOR, TORQUES, {"use_sde": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_actions_of_an_unusual_model(case):
    algorithm, seen, actions, options = CASES[case]
    model = build(algorithm, noise(seen, actions), **options)
    assert_same_actions(model, from_sb3(model))


def test_a_large_image_keeps_its_three_convolutions():
    network = {"features_extractor_kwargs": {"features_dim": 4}}
    camera = spaces.Box(0, 255, (300, 300, 1), np.uint8)
    model = build("A2C", noise(camera, TORQUES), policy="CnnPolicy", network=network)
    raw, seen = play(model, EPISODE)
    expected = model.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(actions_of(from_sb3(model), raw), expected, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_sampled_actions_are_spread_as_the_models_are(algorithm):
    model, _ = of_kind(algorithm, "mlp")
    raw, seen = (np.repeat(x, 20_000, axis=0) for x in play(model, 1))
    policy = from_sb3(model)
    policy.reset(seed=0)
    ours, theirs = (
        np.quantile(x, [0.2, 0.5, 0.8], axis=0)
        for x in (policy.act_batch(raw), model.predict(seen)[0])
    )
    np.testing.assert_allclose(ours, theirs, atol=0.06)


def test_choices_have_the_models_probabilities():
    model = build("PPO", noise(VECTOR, spaces.MultiBinary(3)))
    raw, seen = play(model, 20)
    theirs = model.policy.get_distribution(model.policy.obs_to_tensor(seen)[0]).distribution.probs
    np.testing.assert_allclose(from_sb3(model).probs(raw)[:, 1::2], theirs.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "theirs", "case"),
    [
        *(("ppo", "PPO", kind) for kind in KINDS),
        ("sac", "SAC", "dict"),
        ("dqn", "DQN", "mlp"),
        *(("ppo", "PPO", case) for case in ("far bounds", "normalized, stacked", "stacked dict")),
        ("ppo", "PPO", "normalized image"),
        ("sac", "SAC", "stacked, normalized"),
        ("sac", "SAC", "gsde sac"),
    ],
)
def test_a_run_starts_with_the_models_actions(algorithm, theirs, case):
    if case in KINDS:
        model, make = of_kind(theirs, case)
    else:
        _, seen, actions, options = CASES[case]
        model = build(theirs, make := noise(seen, actions), **options)
    if normalizer := model.get_vec_normalize_env():  # So that one iteration moves no statistic.
        moments = normalizer.obs_rms
        for each in moments.values() if isinstance(moments, dict) else [moments]:
            each.count = 1e12
    small = {} if algorithm == "ppo" else {"capacity": 100, "warm_up": 4, "minibatch": 4}
    run = train(algorithm, make, init=from_sb3(model), envs=1, horizon=12, lr=1e-12, **small)
    raw, seen = play(model, 100)
    expected = model.predict(seen, deterministic=True)[0]
    np.testing.assert_allclose(actions_of(run.policy, raw), expected, atol=1e-5)


def test_sac_starts_with_the_models_critics_and_temperature(caplog):
    make = noise({"b": TORQUES, "a": VECTOR}, TORQUES)
    network = {"net_arch": {"pi": [8], "qf": [12, 6]}}
    model = build("SAC", make, [normalize(), stack(2)], None, network, gamma=0.9, ent_coef=0.3)
    small = {"envs": 1, "horizon": 4, "capacity": 100, "warm_up": 50, "keep_reward_units": True}
    run = train("sac", make, init=from_sb3(model), out="run", **small)
    assert run.settings.gamma == 0.9
    assert "critic" not in caplog.text

    saved = checkpoints.latest(Path("run"))["learner"]["attributes"]
    ours, unit = TwinCritics(None, [19, 12, 6, 1], "relu"), model.get_env().ret_rms.var ** 0.5
    ours.load_state_dict(from_state(None, saved["critics"], "cpu"))
    seen, actions = model.policy.obs_to_tensor(play(model, 5)[1])[0], torch.rand(5, 3)
    values = ours(torch.cat([seen["b"], seen["a"]], dim=1), actions)
    expected = torch.stack(model.critic(seen, actions)) * float(unit)
    torch.testing.assert_close(values, expected, atol=1e-4, rtol=1e-4)
    temperature = from_state(None, saved["log_temperature"], "cpu")["0"].exp()
    assert temperature.item() == pytest.approx(0.3 * unit)


def pendulum(algorithm="PPO", **options):
    wrappers = [normalize(clip_obs=5.0), stack(2)]
    return build(algorithm, lambda: gymnasium.make("Pendulum-v1"), wrappers, **options)


def test_it_evaluates_as_the_model_plays():
    model = pendulum()
    policy, env = from_sb3(model), model.get_env()
    (episode,) = flame_rl.collect("Pendulum-v1", policy, 1, deterministic=True, workers=0)
    env.seed(episode.seed)
    seen = env.reset()
    for expected in episode.actions[:20]:
        action = model.predict(seen, deterministic=True)[0]
        np.testing.assert_allclose(action[0], expected, atol=1e-4)
        seen = env.step(action)[0]
    assert flame_rl.evaluate(policy, "Pendulum-v1", 1, workers=1).mean < 0


@pytest.mark.parametrize(("algorithm", "keyword"), [("ppo", "init"), ("distill", "teacher")])
def test_a_run_resumes_elsewhere_without_the_library(algorithm, keyword):
    how = {keyword: from_sb3(pendulum()), "envs": 2, "horizon": 16, "decay_lr": False}
    alone = train(algorithm, "Pendulum-v1", iterations=2, **how)
    train(algorithm, "Pendulum-v1", out="run", **how)
    shutil.move("run", "moved")
    code = "import sys, flame_rl; sys.modules['stable_baselines3'] = None\n"
    code += "flame_rl.resume('moved', iterations=2, workers=0)"
    subprocess.run([sys.executable, "-c", code], check=True)
    for key, weights in flame_rl.load_policy("moved")._weights.items():
        np.testing.assert_array_equal(weights, alone.policy._weights[key])


def test_a_stored_model_needs_its_normalizer_and_its_stack():
    model = pendulum(n_steps=64, n_epochs=1).learn(64)
    model.save("ppo.zip")
    normalizer = pickle.loads(pickle.dumps(model.get_vec_normalize_env()))
    with pytest.raises(InputError, match="trained under a VecNormalize"):
        from_sb3(sb3.PPO.load("ppo.zip"))
    with pytest.raises(InputError, match="with any VecFrameStack"):
        from_sb3(sb3.PPO.load("ppo.zip"), normalizer)
    env = stack(2)(vec_env.DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
    loaded = from_sb3(sb3.PPO.load("ppo.zip", env), normalizer)
    for key, weights in from_sb3(model)._weights.items():
        np.testing.assert_array_equal(weights, loaded._weights[key])
    with pytest.raises(InputError, match="is a Stable-Baselines3 model"):
        flame_rl.load_policy("ppo.zip")


def test_a_stored_model_with_replay_cannot_tell_of_its_normalizer(caplog):
    sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=10).learn(5).save("sac.zip")
    from_sb3(sb3.SAC.load("sac.zip"), normalizer=False)
    assert not caplog.text
    from_sb3(sb3.SAC.load("sac.zip"))
    assert "does not say whether" in caplog.text


def test_a_model_without_its_env_takes_what_its_network_does(caplog):
    model, _ = of_kind("PPO", "cnn")
    model.save("ppo.zip")
    assert from_sb3(sb3.PPO.load("ppo.zip")).observation_space.shape == (3, 40, 44)
    assert "The model has no env" in caplog.text


class OwnExtractor(layers.FlattenExtractor):
    pass


class OwnPolicy(sb3.ppo.MlpPolicy):
    def _predict(self, observation, deterministic=False):
        return -super()._predict(observation, deterministic)


class OwnWrapper(vec_env.VecMonitor):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": {"features_extractor_class": OwnExtractor}}, "extractor OwnExtractor"),
        ({"network": {"activation_fn": nn.LeakyReLU}}, "activation LeakyReLU"),
        ({"policy": OwnPolicy}, "policy OwnPolicy"),
        ({"wrappers": [OwnWrapper]}, "OwnWrapper does to observations"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        from_sb3(build("PPO", noise(VECTOR, TORQUES), **options))


def test_a_recurrent_model_is_refused():
    contrib = pytest.importorskip("sb3_contrib")
    with pytest.raises(InputError, match="policy RecurrentActorCriticPolicy"):
        from_sb3(contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1"))


def test_other_mistakes_are_refused():
    model = build("PPO", noise(VECTOR, TORQUES))
    with pytest.raises(InputError, match="takes a live"):
        from_sb3("ppo.zip")
    with pytest.raises(InputError, match=r"VecNormalize\.load"):
        from_sb3(model, "vecnormalize.pkl")
    with pytest.raises(InputError, match="do not fit"):
        from_sb3(model, pendulum().get_vec_normalize_env())
    floats, how = spaces.Box(0, 1, (2, 36, 36)), {"policy": "CnnPolicy", "network": UNSCALED}
    with pytest.raises(InputError, match="frames that are stacked along"):
        from_sb3(build("PPO", noise(floats, TORQUES), [stack(2)], **how))
    with pytest.raises(InputError, match="counts the choices"):
        from_sb3(build("PPO", noise(VECTOR, spaces.Discrete(3, start=-1))))
    model.policy.action_net.register_forward_hook(lambda module, inputs, means: -means)
    with pytest.raises(InputError, match="predict differs"):
        from_sb3(model)
