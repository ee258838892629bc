"""Printing, extending and reordering the pipelines, and connectors of the user's own."""

import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl.connectors import (
    ActionConnector,
    ClipRewards,
    Flatten,
    FrameStack,
    HideKeys,
    LearnerConnector,
    NormalizeObservations,
    ObservationConnector,
    text,
)
from flame_rl.errors import ContractError, InputError
from recording import record
from toy_envs import Counter, Noise


class BelowPeak(ObservationConnector):
    """Subtracts the highest value of all earlier iterations."""

    def __init__(self, start=0.0):
        self.state["peak"] = start

    def __call__(self, steps):
        return steps.observations() - self.state["peak"]

    def update(self, steps):
        self.state["peak"] = max(self.state["peak"], steps.observations().max())


class Version(ActionConnector):
    def __init__(self, action):
        self.action = action

    def __call__(self, actions):
        return np.full_like(actions, self.action)


class PayAtTheEnd(LearnerConnector):
    def __call__(self, episodes):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for episode in episodes:
            total = episode.rewards.sum()
            episode.set_rewards(np.zeros(len(episode)))
            episode.set_rewards(total * self.state["calls"], -1)
            episode.set_observations([42], 0)


def printed(env, connectors, **settings):
    return str(record(env, connectors=connectors, **settings)[0].policy.connectors).splitlines()


def test_listed_connectors_go_before_the_defaults_or_replace_their_own_kind():
    connectors = [FrameStack(2), ClipRewards(high=3), NormalizeObservations(clip=5), Version(0)]
    assert printed("Pendulum-v1", connectors) == [
        "env_to_policy: FrameStack(2) -> NormalizeObservations(clip=5) -> Flatten()",
        "policy_to_env: Version(0) -> RescaleActions() -> ClipActions()",
        "learner: ClipRewards(high=3)",
    ]


def test_a_connector_listed_after_a_default_runs_after_it():
    assert printed(Counter, [NormalizeObservations(), FrameStack(2)]) == [
        "env_to_policy: NormalizeObservations() -> FrameStack(2) -> Flatten()",
        "policy_to_env: nothing",
        "learner: nothing",
    ]


def test_hiding_more_keys_does_not_show_the_critics_to_the_actor():
    seen = spaces.Dict({key: spaces.Box(0, 1, (n,)) for key, n in {"a": 1, "b": 2, "c": 4}.items()})
    _, [got] = record(lambda: Noise(seen), critic_keys=["b"], connectors=[HideKeys(["c"])])
    assert (got.inputs.shape[1], got.critic_inputs.shape[1]) == (1, 3)


def test_a_function_reorders_the_pipelines_and_the_stored_policy_keeps_that():
    def edit(pipelines):
        pipelines.env_to_policy.reverse()

    run, _ = record(Counter, connectors=edit)
    chain = flame_rl.load_policy(run.folder).connectors.env_to_policy
    assert [type(connector) for connector in chain] == [Flatten, NormalizeObservations]


def test_a_users_state_reaches_collection_and_is_saved_with_the_policy():
    given = BelowPeak(start=1.0)
    how = {"normalize_observations": False, "envs": 1, "horizon": 3, "iterations": 2}
    run, seen = record(Counter, connectors=[given], **how)
    assert [s.inputs[:, 0].tolist() for s in seen] == [[-1, 0, 1], [-2, -1, 0]]
    np.testing.assert_allclose(seen[1].log_probs, seen[1].log_probs_again, atol=1e-5)
    assert given.state == {"peak": 1.0}
    with pytest.raises(InputError, match=r"BelowPeak.*connectors="):
        flame_rl.load_policy(run.folder)
    policy = flame_rl.load_policy(run.folder, connectors=[given])
    assert policy.connectors.env_to_policy[0].state == {"peak": 2.0}


def test_a_users_learner_connector_rewrites_episodes_for_the_learner_alone():
    reported = []
    how = {"normalize_observations": False, "envs": 1, "horizon": 3, "iterations": 2}
    how["callbacks"] = [lambda run, metrics, episodes: reported.append(episodes[0].rewards)]
    _, seen = record(Counter, connectors=[PayAtTheEnd()], **how)
    assert [s.episodes[0].rewards.tolist() for s in seen] == [[0, 0, 6], [0, 0, 12]]
    assert seen[0].inputs[:, 0].tolist() == [42, 1, 2]
    assert np.array(reported).tolist() == [[1, 2, 3]] * 2


def test_a_users_action_connector_decides_what_the_env_gets():
    _, [seen] = record(Noise, connectors=[Version(2)])
    assert {action for episode in seen.episodes for action in episode.actions} == {2}
    assert len(seen.samples.unique()) > 1


def test_a_connector_reads_kept_infos():
    class ShowInfo(ObservationConnector):
        lookback = 1

        def __call__(self, steps):
            return steps.infos(back=1).get("t", np.zeros(len(steps)))[:, None]

    how = {"normalize_observations": False, "envs": 1, "horizon": 6, "info_keys": ["t"]}
    _, [seen] = record(Counter, connectors=[ShowInfo()], **how)
    assert seen.inputs[:, 0].tolist() == [0, 0, 1] * 2
    np.testing.assert_allclose(seen.log_probs, seen.log_probs_again, atol=1e-5)


def test_connectors_that_work_in_place_spoil_neither_observations_nor_samples():
    class Shift(ObservationConnector):
        def __call__(self, steps):
            observations = steps.observations()
            observations += 100
            return observations

    class Double(ActionConnector):
        def __call__(self, actions):
            actions *= 2
            return actions

    def env():
        return Noise(action_space=spaces.Box(-1, 1, (2,)))

    _, [seen] = record(env, connectors=[Shift(), Double()], normalize_observations=False)
    assert max(abs(episode.observations).max() for episode in seen.episodes) <= 5
    assert (seen.inputs - 100).abs().max() <= 5
    np.testing.assert_allclose(seen.log_probs, seen.log_probs_again, atol=1e-5)


class UpdatesAsItActs(BelowPeak):
    def __call__(self, steps):
        self.state["peak"] += 1
        return steps.observations()


class Acts(ActionConnector):
    def __init__(self, change):
        self.change = change

    def __call__(self, actions):
        return self.change(actions)


class ReadsTooFar(ObservationConnector):
    def __call__(self, steps):
        return steps.observations(back=1)


class Widens(ObservationConnector):
    def __call__(self, steps):
        return np.tile(steps.observations(), 2)


class ReturnsNoSpace(BelowPeak):
    def setup(self, observation_space, action_space):
        pass


class KeepsText(BelowPeak):
    def __init__(self):
        self.state["peak"] = "high"


class SpoilsRewards(LearnerConnector):
    def __call__(self, episodes):
        episodes[0].set_rewards(np.nan, 0)


@pytest.mark.parametrize(
    ("connectors", "error", "message"),
    [
        ([FrameStack], InputError, "list of instances"),
        (FrameStack, InputError, "list of instances"),
        (lambda p: p.learner.append(Flatten()), InputError, "learner takes instances of Learner"),
        ([ReturnsNoSpace()], InputError, r"ReturnsNoSpace\(\).setup returned is None"),
        ([KeepsText()], InputError, "cannot be saved"),
        ([ReadsTooFar()], ContractError, "lookback = 0 read 1 step"),
        ([Widens()], ContractError, r"Widens\(\) gave .*shape \(2,\), but its space has \(1,\)"),
        ([UpdatesAsItActs()], ContractError, r"changed state\['peak'\] in __call__"),
        ([Acts(list)], ContractError, "gave <class 'list'> for actions of shape"),
        ([Acts(np.atleast_2d)], ContractError, r"gave \(1, 1\) for actions of shape \(1,\)"),
        ([Version(5)], ContractError, r"step 1 .* action is 5, outside 0 to 1"),
        ([SpoilsRewards()], ContractError, r"SpoilsRewards\(\) made a reward NaN"),
    ],
)
def test_a_misused_connector_is_explained(connectors, error, message):
    with pytest.raises(error, match=message):
        record(Counter, connectors=connectors)


@pytest.mark.parametrize(
    "connector",
    [
        FrameStack(4),
        FrameStack(np.int64(4)),
        ClipRewards(-np.inf, high=2),
        HideKeys(["info", "a:b"]),
    ],
)
def test_a_built_in_connector_is_rebuilt_from_its_text(connector):
    rebuilt = text.from_text(text.to_text(connector))
    assert (type(rebuilt), vars(rebuilt)) == (type(connector), vars(connector))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("FrameStak(4)", "Did you mean 'FrameStack'"),
        ("FrameStack(n)", "plain arguments"),
        ("FrameStack(1, 2)", "Cannot build"),
        ("Pipelines()", "not a connector"),
    ],
)
def test_text_that_is_no_connector_is_explained(line, message):
    with pytest.raises(InputError, match=message):
        text.from_text(line)
