"""Masks in the forms that other libraries ask for are obeyed, or refused with the form to use."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl import ContractError, InputError
from flame_rl.connectors import ActionMask
from recording import train
from toy_envs import collect_episode
from toy_games import Nim


class Pick(gymnasium.Env):
    """Three steps, each of which pays 1 for the one legal action of five."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(5, start=2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.deal()

    def step(self, action):
        reward, self.t = float(action == self.legal), self.t + 1
        observation, info = self.deal()
        return observation, reward, self.t == 3, False, info

    def deal(self):
        self.legal = int(self.np_random.integers(2, 7))
        return self.observe(), self.info()

    def mask(self):
        return np.arange(2, 7) == self.legal

    def observe(self):
        return 0

    def info(self):
        return {}


def pick(**members):
    return type("Pick", (Pick,), members)


def in_observation(key):
    space = spaces.Dict({"obs": spaces.Discrete(1), key: spaces.MultiBinary(5)})
    return pick(observation_space=space, observe=lambda self: {"obs": 0, key: self.mask()})


def only_while_playing(self):
    assert self.t < 3
    return self.mask().tolist()


class Mirrored(gymnasium.ActionWrapper):
    def action(self, action):
        return 8 - action


class NimWithMethod(Nim):
    def show_moves(self):
        self.infos = {0: {}, 1: {}}

    def action_masks(self):
        return [True, False]

    def step(self, action):
        return super().step(action and 0)


WITH_METHOD = pick(action_masks=only_while_playing)
OBEYED = {
    "sb3-contrib": WITH_METHOD,
    "under wrappers": lambda: gymnasium.wrappers.TimeLimit(WITH_METHOD(), 9),
    "microrts": pick(get_action_mask=Pick.mask),
    "property": pick(action_mask=property(Pick.mask)),
    "MuZero": pick(legal_actions=lambda self: [self.legal]),
    "a generator": pick(get_valid_actions=lambda self: (a for a in [self.legal])),
    "Tianshou": in_observation("mask"),
    "SMAC": in_observation("avail_actions"),
    "plural": pick(info=lambda self: {"action_masks": self.mask().astype(np.float32)}),
}


@pytest.mark.parametrize("name", OBEYED)
def test_it_is_obeyed_in_training_evaluation_and_random_play(name, capsys):
    run = train("ppo", OBEYED[name], horizon=6, quiet=False)
    assert "Actions are masked by" in capsys.readouterr().out
    assert run.metrics[-1]["return_mean"] == 3
    for policy in (flame_rl.load_policy(run.folder), None):
        assert flame_rl.evaluate(policy, OBEYED[name], workers=0).mean == 3


@pytest.mark.parametrize("how", [{"collect": collect_episode}, {"step_timeout": 60, "envs": 1}])
@pytest.mark.slow
def test_a_method_is_obeyed_in_a_loop_and_in_a_subprocess(how):
    run = train("ppo", WITH_METHOD, **how)
    assert run.metrics[-1]["return_mean"] == 3
    for key in ("action_masks", "action_mask"):
        assert run.policy.act(0, info={key: np.arange(5) == 4}) == 6


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (pick(info=lambda self: {"legal_moves": [self.legal]}), InputError, "lists actions"),
        (pick(info=lambda self: {"invalid_action_mask": ~self.mask()}), InputError, "not allowed"),
        (
            pick(info=lambda s: {"action_mask": s.mask()} if s.t == 2 else {}),
            ContractError,
            "at a step",
        ),
        (
            pick(
                observation_space=spaces.Dict(me=in_observation("action_mask").observation_space),
                observe=lambda self: {"me": {"obs": 0, "action_mask": self.mask()}},
            ),
            InputError,
            "is nested",
        ),
        (lambda: Mirrored(WITH_METHOD()), InputError, "the actions that Mirrored gives"),
        (pick(action_masks=lambda self: 1 / 0), InputError, "raised ZeroDivisionError"),
        (NimWithMethod, InputError, "not read in a game"),
    ],
)
def test_any_other_is_refused_with_the_form_to_use(env, error, message):
    with pytest.raises(error, match=f'{message}.* as "action_mask", in info or'):
        train("ppo", env)
    assert train("ppo", env, masks="none").metrics


def test_a_users_own_connector_settles_it_and_other_lists_are_no_masks():
    env = pick(info=lambda self: {"legal_moves": [self.legal], "ok": self.mask()})
    run = train("ppo", env, connectors=[ActionMask("info", key="ok")])
    assert run.metrics[-1]["return_mean"] == 3
    other = pick(info=lambda self: {"legal_moves": ["e4"]}, legal_actions=lambda self, player: [])
    assert train("ppo", other).metrics[-1]["return_mean"] < 2


def test_a_policy_that_was_trained_without_the_mask_is_warned_of(caplog):
    policy = train("ppo", WITH_METHOD, masks="none").policy
    assert flame_rl.evaluate(policy, WITH_METHOD, workers=0).mean < 3
    assert "does not obey the mask in the env's action_masks" in caplog.text


def abstract(self):
    raise NotImplementedError


def test_what_only_has_a_masks_name_is_left_alone_and_a_doubtful_one_is_warned_of(caplog):
    env = pick(action_mask=True, legal_actions=abstract, info=lambda self: {"action_masks": None})
    assert train("ppo", env).metrics
    assert not caplog.text
    train("ppo", pick(info=lambda self: {"mask": self.mask()}))
    assert "info['mask'] is not obeyed" in caplog.text
