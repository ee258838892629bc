"""`atari:GAME` beside Stable-Baselines3's AtariWrapper. .ci/release installs that."""

import gymnasium
import numpy as np
import pytest

import flame_rl

pytest.importorskip("ale_py")
pytest.importorskip("cv2")
wrappers = pytest.importorskip("stable_baselines3.common.atari_wrappers")


def assert_same_frame(ours, theirs):
    """They round to grey before they shrink a screen, and we only round once."""
    assert abs(ours.astype(int) - theirs[:, :, 0]).max() <= 1


# Freeway has neither FIRE nor lives, Ms. Pac-Man has no FIRE, and Air Raid has a taller screen.
@pytest.mark.parametrize("game", ["Breakout", "SpaceInvaders", "Freeway", "MsPacman", "AirRaid"])
@pytest.mark.parametrize("ends_at_life", [True, False])
def test_a_game_has_the_same_frames_lives_and_score(game, ends_at_life):
    raw = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(f"{game}NoFrameskip-v4"))
    theirs = wrappers.AtariWrapper(raw, terminal_on_life_loss=ends_at_life, clip_reward=False)
    ours = flame_rl.make_env(f"atari:{game}", env_kwargs={"end_at_lost_life": ends_at_life})
    assert ours.action_space == theirs.action_space
    theirs.set_wrapper_attr("override_num_noops", np.random.default_rng(3).integers(1, 31))
    assert_same_frame(ours.reset(seed=3)[0], theirs.reset(seed=3)[0])
    score, restarts = 0, 0
    for action in np.random.default_rng(0).integers(ours.action_space.n, size=500):
        frame, reward, is_over, _, info = ours.step(action)
        their_frame, _, has_ended, *_ = theirs.step(action)
        assert is_over == raw.unwrapped.ale.game_over()
        if has_ended and not is_over:
            their_frame, restarts = theirs.reset()[0], restarts + 1
        score += reward
        assert (score, info["lives"]) == (raw.episode_returns, raw.unwrapped.ale.lives())
        if is_over:  # Their last frame may be that of the step before.
            break
        assert_same_frame(frame, their_frame)
    if game in ("Breakout", "SpaceInvaders", "MsPacman"):
        assert bool(restarts) == ends_at_life
