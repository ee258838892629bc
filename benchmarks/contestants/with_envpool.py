"""EnvPool, with a NumPy policy."""

import envpool
from protocol import CORES, HORIZON, numpy_policy, rate, serve


def collection(env, envs, batches=1):
    """With two batches it is asynchronous: one is stepped while the policy acts on the other."""
    size = envs // batches
    pool = envpool.make_gymnasium(env, num_envs=envs, batch_size=size, num_threads=CORES, seed=0)
    act = numpy_policy(pool.observation_space, pool.action_space)
    pool.async_reset()

    def collect():
        for _ in range(HORIZON):
            observations, _, _, _, info = pool.recv()
            pool.send(act(observations).astype(pool.action_space.dtype), info["env_id"])
        return HORIZON * size

    rate(collect)


if __name__ == "__main__":
    serve(globals())
