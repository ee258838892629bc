"""FewLegal raises at an illegal action, so a run that ends has chosen none."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import flame_rl
from flame_rl.connectors import ActionMask, FrameStack
from flame_rl.errors import ContractError, InputError
from flame_rl.spaces import ActionLayout, as_tree
from flame_rl.spaces.mask_parts import count_choices, join_mask
from recording import record, train
from toy_envs import Counter, FewLegal, Noise, collect_episode

either_collector = pytest.mark.parametrize("loop", [None, collect_episode], ids=["ours", "theirs"])


@either_collector
@pytest.mark.parametrize("source", ["info", "observation", "both"])
def test_only_the_3_legal_actions_of_1500_are_ever_chosen(source, loop):
    how = {"envs": 4, "horizon": 6, "episodes_per_iteration": 6, "epochs": 2, "iterations": 2}
    run = train("ppo", lambda: FewLegal(source), collect=loop, connectors=[FrameStack(2)], **how)
    assert run.metrics[0]["entropy"] == pytest.approx(np.log(3), abs=0.01)
    policy, env = flame_rl.load_policy(run.folder), FewLegal(source)
    for player in (policy, None):
        assert set(flame_rl.evaluate(player, lambda: FewLegal(source), 4, workers=0).lengths) == {4}
    observation, info = env.reset(seed=0)
    policy.reset(seed=0)
    chosen = {policy.act(observation, info=info) for _ in range(40)}
    assert chosen == set(np.flatnonzero(env.mask))


@either_collector
@pytest.mark.parametrize("source", ["info", "observation"])
def test_a_mask_that_allows_nothing_is_an_error_that_names_the_step(source, loop):
    with pytest.raises(ContractError, match=r"step 3 of the episode with seed .* allows no action"):
        train("reinforce", lambda: FewLegal(source, stuck_after=2), collect=loop, envs=2)


def test_a_loaded_policy_asks_for_the_mask_that_it_needs():
    policy = train("ppo", FewLegal, envs=1, horizon=2).policy
    with pytest.raises(InputError, match=r"policy.act\(obs, info=info\)"):
        policy.act([0])
    with pytest.raises(InputError, match="allows no action"):
        policy.act([0], info={"action_mask": np.zeros(1500)})
    with pytest.raises(InputError, match="has 3 values, but the action space has 1500 choices"):
        policy.act([0], info={"action_mask": [1, 1, 1]})


def test_a_mask_in_parts_covers_each_discrete_part_of_the_action():
    class InParts(Noise):
        def info(self):
            return {"legal": (np.int8([0, 0, 1]), (np.int8([0, 1]), np.int8([1, 0])))}

    parts = [spaces.Discrete(3, start=1), spaces.Box(0, 1), spaces.MultiDiscrete([2, 2])]
    connectors = [ActionMask("info", key="legal")]
    _, [seen] = record(lambda: InParts(action_space=spaces.Tuple(parts)), connectors=connectors)
    for choices, _, pairs in (episode.actions for episode in seen.episodes):
        assert (choices == 3).all()
        assert (pairs == [1, 0]).all()


class Fighter(Noise):
    """Its mask's keys are not in the order of its action's. It raises at an illegal action."""

    def __init__(self, source):
        parts = [
            ("move", spaces.Discrete(2)),
            ("aim", spaces.Box(0, 1)),
            ("hit", spaces.Discrete(3)),
        ]
        self.source, self.mask = source, {"hit": np.int8([0, 0, 1]), "move": np.int8([1, 0])}
        super().__init__(action_space=spaces.Dict(parts))
        if source == "observation":
            mask = spaces.Dict({"hit": spaces.MultiBinary(3), "move": spaces.MultiBinary(2)})
            self.observation_space = spaces.Dict(action_mask=mask, x=spaces.Box(0, 1))

    def observe(self, space):
        if self.source == "observation":
            return {"action_mask": self.mask, "x": np.float32([0.5])}
        return super().observe(space)

    def info(self):
        masks = {"info": self.mask, "info, as sample takes it": self.mask | {"aim": None}}
        return {"action_mask": masks[self.source]} if self.source in masks else {}

    def step(self, action):
        assert (action["move"], action["hit"]) == (0, 2)
        return super().step(action)


@either_collector
@pytest.mark.parametrize("source", ["info", "info, as sample takes it", "observation"])
def test_the_parts_of_a_mask_are_matched_to_those_of_a_dict_action_by_key(source, loop):
    how = {"envs": 4, "horizon": 6, "episodes_per_iteration": 6, "iterations": 1}
    run = train("ppo", lambda: Fighter(source), collect=loop, **how)
    observation, info = Fighter(source).reset(seed=0)
    action = flame_rl.load_policy(run.folder).act(observation, info=info)
    assert (action["move"], action["hit"]) == (0, 2)


PAIR = {"move": spaces.Discrete(2), "hit": spaces.Discrete(3)}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[200, 100], [3, 4]], dtype=np.uint8),
        spaces.MultiBinary([2, 3]),
        spaces.Tuple([spaces.Box(0, 1), spaces.Dict(PAIR), spaces.MultiBinary(2)]),
    ],
)
def test_a_mask_has_as_many_values_as_the_policy_has_choices(space):
    assert count_choices(as_tree(space)) == ActionLayout(space).choices


@pytest.mark.parametrize("box", [(), (None,)])
@pytest.mark.parametrize("kind", [tuple, list])
def test_a_tuple_mask_may_leave_out_the_part_of_a_box(kind, box):
    mask = kind([*box, {"hit": [0, 0, 1], "move": [1, 0]}])
    assert join_mask((spaces.Box(0, 1), PAIR), mask, "mask").tolist() == [[1, 0, 0, 0, 1]]


@pytest.mark.parametrize("source", ["info", "observation"])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"Hit": [0, 0, 1], "move": [1, 0]}, "has the key 'Hit', but the action's are"),
        ({"hit": [0, 1], "move": [1, 0, 0]}, r"\['move'\] has 3 values, but that part .* has 2"),
        ({"move": [1, 0]}, r"\['hit'\] has 0 values"),
    ],
)
def test_a_part_of_a_mask_that_does_not_fit_is_named(source, mask, message):
    def make_env():
        env = Fighter(source)
        env.mask = {key: np.int8(part) for key, part in mask.items()}
        if source == "observation":
            parts = {key: spaces.MultiBinary(len(part)) for key, part in mask.items()}
            env.observation_space["action_mask"] = spaces.Dict(parts)
        return env

    with pytest.raises(ContractError, match=message):
        train("ppo", make_env, envs=2, horizon=4, iterations=1)


@pytest.mark.parametrize("source", ["info", "observation"])
def test_the_slots_of_a_vector_env_that_are_not_in_use_obey_their_masks(source):
    def make_envs(num_envs):
        return gymnasium.vector.SyncVectorEnv([lambda: Fighter(source)] * num_envs)

    run = train("ppo", make_envs, engine="vector", envs=4, groups=1, horizon=8, iterations=1)
    result = flame_rl.evaluate(run.policy, make_envs, 10, engine="vector", workers=0)
    assert len(set(result.lengths)) > 1  # So some slots were idle while others played.


def test_a_loop_may_supply_the_mask_once_the_connector_is_there():
    class Masking:
        def __init__(self, policy):
            self.policy = policy

        def act(self, obs, info):
            return self.policy.act(obs, info={"action_mask": [0, 1]})

    def loop(env, policy, seed):
        return collect_episode(env, Masking(policy), seed)

    with pytest.raises(ContractError, match=r'connectors=\[ActionMask\("info"\)\]'):
        record(Counter, collect=loop)
    _, [seen] = record(Counter, collect=loop, connectors=[ActionMask("info")])
    assert seen.samples.unique().tolist() == [1]
    assert seen.log_probs_again.abs().max() == 0


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0, -np.inf, 0], "holds -inf"), ([0, 1, 2], "holds 2"), ([1, 1], "has 2 values")],
)
def test_a_mask_of_logits_or_indices_or_of_the_wrong_size_is_refused(mask, message):
    class Mistaken(Noise):
        def info(self):
            return {"action_mask": mask}

    with pytest.raises(ContractError, match=f"In Mistaken, at step 1 .*{message}"):
        flame_rl.collect(Mistaken, workers=0)
