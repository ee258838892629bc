"""Fits a linear model with a parameter server, from a replay buffer that all executors share."""

import numpy as np

from flame_sdk import Runner, get_object, patch_object, put_object

TRUE_WEIGHTS = np.array([2.0, -3.0, 0.5])
ROUNDS, CALLS, SAMPLES = 20, 4, 32


class ParameterServer:
    def __init__(self):
        self.weights = np.zeros_like(TRUE_WEIGHTS)

    def read(self):
        return self.weights

    def apply(self, *reports):
        gradients, losses = zip(*reports, strict=True)
        self.weights -= 0.2 * np.mean(gradients, axis=0)
        return np.mean(losses)


def join(base, deltas):
    return np.concatenate([base, *deltas])


def main():
    with Runner("parameter-server") as runner:
        replay = put_object("parameter-server/replay", np.empty((0, len(TRUE_WEIGHTS) + 1)))

        def work(weights, seed):
            """Adds new samples to the buffer, and returns a gradient on a draw from all of it."""
            rng = np.random.default_rng(seed)
            x = rng.normal(size=(SAMPLES, len(weights)))
            y = x @ TRUE_WEIGHTS + rng.normal(scale=0.1, size=SAMPLES)
            patch_object(replay, np.column_stack([x, y]))

            batch = rng.choice(get_object(replay, join), SAMPLES)
            x, y = batch[:, :-1], batch[:, -1]
            errors = x @ weights - y
            return 2 * x.T @ errors / SAMPLES, np.mean(errors**2)

        server, worker = runner.service(ParameterServer()), runner.service(work)
        losses = []
        for step in range(ROUNDS):  # Futures are arguments, so this loop waits for nothing.
            weights = server.read()
            losses.append(server.apply(*(worker(weights, (step, n)) for n in range(CALLS))))

        for step, loss in enumerate(losses, 1):
            print(f"round {step:2}  loss {loss.get():.4f}")
        samples = len(get_object(replay, join))
        print(f"weights {server.read().get().round(2)} from {samples} samples")


if __name__ == "__main__":
    main()
