"""Tries a batched engine against the real env, on the same seeds and random actions."""

import numpy as np

from flame_rl.envs.engine import Engine

_STEPS, _EPISODE_STEPS = 300, 150


def first_difference(ours: Engine, real: Engine) -> str:
    """Words for it, or "". Observations must have the same bits. Each engine has one slot."""
    slot, rng, space = np.arange(1), np.random.default_rng(0), real.action_space
    ours.cap = real.cap = _EPISODE_STEPS
    low, high = (
        np.nan_to_num(getattr(space, name), posinf=1, neginf=-1) for name in ("low", "high")
    )
    has_ended = True
    for step in range(_STEPS):
        if has_ended:
            starts = ours.reset(slot, [step]), real.reset(slot, [step])
            seen = [{"observation": first, **infos} for first, infos in starts]
        else:
            action = rng.uniform(low, high).astype(space.dtype)[None]
            results = ours.step(slot, action), real.step(slot, action)
            seen = [
                {"observation": x.observations, "reward": x.rewards, **x.infos}
                | {"ending": np.append(x.terminated, x.truncated)}
                for x in results
            ]
        for name in seen[0] | seen[1]:
            one, other = (np.asarray(each.get(name, np.nan), float) for each in seen)
            slack = 0 if name == "observation" else 1e-6
            if one.shape != other.shape or not np.allclose(one, other, slack, slack):
                return f"its {name} differs at {real.moment(0)}"
        has_ended = "ending" in seen[1] and bool(seen[1]["ending"].any())
    return ""
