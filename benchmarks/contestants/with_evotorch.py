"""EvoTorch, with its actors on the cluster at RAY_ADDRESS."""

import ray
from evotorch.algorithms import PGPE
from evotorch.neuroevolution import GymNE, VecGymNE
from protocol import CORES, POPULATION, rate, serve


def evolution(env, vectorized):
    ray.init(address="auto", log_to_driver=False)
    problem = (VecGymNE if vectorized else GymNE)(
        env, "Linear(obs_length, act_length)", observation_normalization=True, num_actors=CORES
    )
    rates = {"center_learning_rate": 0.01, "stdev_learning_rate": 0.1, "radius_init": 0.3}
    searcher = PGPE(problem, popsize=POPULATION, **rates)

    def generation():
        before = problem.interaction_count
        searcher.step()
        return problem.interaction_count - before

    rate(generation)


if __name__ == "__main__":
    serve(globals())
