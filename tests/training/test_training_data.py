"""What `data` and `demos` take, what they refuse, and how a resume knows them again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import flame_rl
import small_runs
from flame_rl import Episode, InputError
from flame_rl.algorithms.sac import SAC
from flame_rl.storage import data_spec
from recording import train
from small_runs import outcome
from toy_envs import Counter, FewLegal

ENV = "Pendulum-v1"
TINY = {"hidden": (8,), "minibatch": 8, "steps_per_iteration": 3, "eval_episodes": 1}


def record(out=None, seed=0, env=ENV):
    return flame_rl.collect(env, None, 3, seed=seed, out=out, workers=0)


def clone(data, env=ENV, **changes):
    return train("bc", env, data=data, **TINY | changes)


def episode(obs=(1, 0, 0), action=(0,), reward=0):
    """Three steps of Pendulum, of which the last is as given. Plain lists, as a log may hold."""
    made = Episode([1, 0, 0])
    made.add([0.5], [1, 0, 0], 0, False, False)
    made.add([0.5], [1, 0, 0], 0, False, False)
    made.add(list(action), list(obs), reward, False, True)
    return made


def test_every_form_of_the_same_data_gives_the_same_weights():
    record("data")
    stored, held = flame_rl.load_episodes("data"), record()
    forms = ["data", Path("data"), ["data"], "['data']", stored, held, list(held), iter(held)]
    first, *others = (outcome(clone(form).folder) for form in forms)
    assert others == [first] * len(others)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": (1, 0, np.nan)}, "episode 1 of data, at step 3: observation"),
        ({"action": (np.inf,)}, "episode 1 of data, at step 2: action"),
        (
            {"action": (2.1,)},
            "episode 1 of data, at step 2: action holds 2.1, past the env's bound",
        ),
        ({"obs": (1, 0)}, "episode 1 of data, the observations differ in shape"),
        ({"reward": np.nan}, "reward"),
    ],
)
def test_a_bad_value_is_refused_with_its_episode_and_field(changes, message):
    with pytest.raises(flame_rl.FlameError, match=message):
        clone([episode(), episode(**changes)], out="run")
    assert not Path("run").exists()


def test_actions_at_their_bounds_are_fine():
    data = [episode(action=(x,)) for x in (2, -2, 2.000001)]
    for actor in ("ppo", "sac"):
        assert np.isfinite(clone(data, actor=actor).metrics[-1]["policy_loss"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "data is empty"),
        ([Episode([1, 0, 0])], "has no steps"),
        ("nowhere", "nowhere"),
        (5, "data takes a folder"),
        ({"observations": []}, "data takes a folder"),
        (None, "Give them as data="),
    ],
    ids=repr,
)
def test_what_is_no_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        clone(data)


def test_another_envs_data_is_refused():
    record("data", env="CartPole-v1")
    with pytest.raises(InputError, match=r"episode 0 of .*data: observation has shape \(4,\)"):
        clone(list(flame_rl.load_episodes("data")))
    with pytest.raises(InputError, match="episode 0 of demos: observation has shape"):
        train("sac", ENV, demos=record(env="CartPole-v1"))


def test_a_damaged_shard_is_named():
    record("data")
    shard = next(Path("data").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(flame_rl.FlameError, match=shard.name):
        clone("data")


def test_a_missing_shard_is_named_and_the_rest_can_be_used():
    flame_rl.collect("CartPole-v1", None, 100, out="data", workers=0)
    first, *rest = sorted(Path("data").glob("*.safetensors"))
    assert rest
    first.unlink()
    with pytest.raises(InputError, match=f"{first.name} is missing"):
        clone("data", "CartPole-v1")
    assert clone(flame_rl.load_episodes("data", partial=True), "CartPole-v1").metrics


def test_a_dataset_of_another_task_with_the_same_shapes_is_refused():
    flame_rl.collect("Walker2d-v5", None, 1, out="data", workers=0)
    with pytest.raises(InputError, match="recorded on Walker2d-v5, and this run is on HalfCheetah"):
        clone("data", "HalfCheetah-v5")
    assert clone(list(flame_rl.load_episodes("data")), "HalfCheetah-v5").metrics


def test_observations_in_other_units_are_warned_of(caplog):
    clone([episode(obs=(1.5, 0, -9))], held_out=0)
    assert not caplog.text
    clone([episode(obs=(1, 0, -458))], held_out=0)
    assert "observation holds -458, where the env's is from -8 to 8" in caplog.text


def test_tuples_of_numbers_are_taken_as_lists_are():
    def logged(form):
        made = Episode(form([1, 0, 0]))
        for x in (0.5, -1):
            made.add(form([x]), form([0, 1, x]), 0, False, False)
        return outcome(clone([made]).folder)

    assert logged(tuple) == logged(list)


def test_infos_must_have_one_shape_and_may_be_rare():
    def logged(*infos):
        made = Episode([1, 0, 0], infos[0], info_keys=[*infos[0]])
        made.add([0], [1, 0, 0], 0, False, True, infos[1])
        return made

    with pytest.raises(InputError, match="episode 0 of data, the infos differ in shape"):
        clone([logged({"x": [1]}, {"x": [1, 2]})])
    assert clone([logged({"x": 1}, {"x": 2}), episode()], info_keys=["x"]).metrics


def test_data_too_large_for_memory_is_refused(monkeypatch):
    record("data")
    monkeypatch.setattr(data_spec, "usable_memory", lambda: 10_000)
    with pytest.raises(InputError, match="Give fewer episodes"):
        clone("data")


def test_data_must_have_the_masks_and_obey_them():
    mask = np.arange(1500) < 3
    for info, message in [({}, r"no info\['action_mask'\]"), ({"action_mask": mask}, "rules out")]:
        made = Episode([0], info)
        made.add(7, [1], 0, True, False, info)
        with pytest.raises(InputError, match=f"episode 0 of data.*{message}"):
            clone([made], FewLegal)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("ppo", {"data": "x"}, "clone them with bc"),
        ("ppo", {"demos": "x"}, "Use sac, crossq or dqn"),
        ("sac", {"data": "x"}, "as demos="),
        ("bc", {"demos": "x"}, "as data="),
        ("sac", {"demo_share": 0.5}, "only with demos"),
        ("sac", {"her_goals": 8}, "only with her"),
        ("bc", {"data": "x", "stop_return": 0, "eval_every": 0}, "needs eval_every"),
        ("sac", {"demos": [episode()], "demo_share": 1}, "each side needs one"),
    ],
)
def test_a_setting_that_the_algorithm_would_ignore_is_refused(algorithm, settings, message):
    with pytest.raises(InputError, match=message):
        train(algorithm, ENV, **settings)


@pytest.mark.parametrize("name", ["data", "demos"])
def test_a_resume_notices_other_data_and_follows_moved_data(name):
    record("data")
    how = TINY | {"algorithm": "bc"} if name == "data" else {"algorithm": "sac", "hidden": (8,)}
    train(**how, env=ENV, **{name: "data"}, out="run")
    Path("data").rename("moved")
    record("data", seed=1)
    with pytest.raises(InputError, match="other episodes"):
        small_runs.resume(iterations=2)
    small_runs.resume(iterations=2, **{name: "moved"})
    shutil.rmtree("data")
    assert len(small_runs.resume(iterations=3).metrics) == 3


def test_episodes_in_memory_must_be_given_again():
    clone(record(), out="run")
    with pytest.raises(InputError, match=r"resume\(folder, data=...\)"):
        small_runs.resume(iterations=2)
    with pytest.raises(InputError, match="other episodes"):
        small_runs.resume(iterations=2, data=record(seed=1))
    assert len(small_runs.resume(iterations=2, data=record()).metrics) == 2


@pytest.mark.parametrize("prioritized", [False, True])
def test_demos_have_their_share_of_every_minibatch_and_are_never_overwritten(prioritized):
    class Probed(SAC):
        def _fit_critics(self, steps, *rest):
            shares.append((steps.inputs()[0] >= 500).float().mean().item())
            return super()._fit_critics(steps, *rest)

    shares, demos = [], record(env=lambda: Counter(first=500))
    how = {"warm_up": 0, "capacity": 20, "minibatch": 8, "intensity": 1, "iterations": 3}
    how |= {"normalize_observations": False, "prioritized": prioritized}
    train(Probed, Counter, demos=demos, demo_share=0.375, **how)
    assert shares == [0.375] * 24
