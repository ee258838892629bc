"""What the driver and the executors share: the envs, and how one episode is played."""

from flame_rl import Episode

ENVS = {
    "cartpole": "CartPole-v1",
    "halfcheetah": "HalfCheetah-v5",
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "ant": "Ant-v5",
}


def collect_episode(env, policy, seed):
    """An ordinary loop. Executors run many at once, and batch their calls of policy.act."""
    obs, _ = env.reset(seed=seed)
    episode = Episode(obs)
    while not episode.done:
        action = policy.act(obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        episode.add(action, obs, reward, terminated, truncated)
    return episode
