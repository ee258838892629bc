"""One iteration's steps, as the tensors that a learner needs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from flame_rl.algorithms import losses
from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.data.batch import Batch
from flame_rl.data.episode import Episode
from flame_rl.data.rollout import Rollout, Rollouts, TableReader, final_reader
from flame_rl.nn.collectives import current_shard, gather
from flame_rl.nn.memory import Memory
from flame_rl.nn.tensor_connectors import TensorPreprocessor
from flame_rl.policy.spec import PolicySpec
from flame_rl.policy.torch_networks import to_tensors
from flame_rl.spaces import Array, Tree, trees

Values = TypeVar("Values", Tensor, Array)
_ROWS_AT_ONCE, _ROWS_AT_ONCE_ON_A_GPU, _VALUES_AT_ONCE = 2048, 2**17, 2**28
_CACHED_BYTES = 2**17
"""Observations are preprocessed this much at a time, so that they stay in the CPU's cache."""
_FEWEST_SCANNED = 8
"""With fewer envs in a group, a scan's array calls take longer than a loop over the steps."""


class Preprocessing(NamedTuple):
    """How stored observations become the inputs of the actor and of the critic."""

    spec: PolicySpec
    actor: Preprocessor | TensorPreprocessor
    critic: Preprocessor | TensorPreprocessor
    """The actor's own, unless there are `critic_keys`."""
    device: torch.device


class Experience:
    """One iteration's steps, for `update` to learn from.

    Tensors have a row for each step, episode after episode. Each is made when first read. With
    shards, it has those of one shard.
    """

    def __init__(
        self, steps: Batch | Rollouts, preprocessing: Preprocessing, continues: bool
    ) -> None:
        """`continues` says whether an episode that is cut goes on in the next iteration."""
        _, self._for_actor, self._for_critic, self._device = preprocessing
        has_lookback = self._for_actor.lookback or self._for_critic.lookback
        self._steps, self._continues = steps.to_batch() if has_lookback else steps, continues

    def __len__(self) -> int:
        return self._steps.steps

    @property
    def episodes(self) -> Sequence[Episode]:
        """The episodes, or pieces of them, that the rows come from."""
        return self._steps

    @property
    def total_steps(self) -> int:
        """The iteration's steps, in all shards."""
        return sum(gather("the number of its steps", len(self)))

    def minibatches(self, count: int, sequences: "Sequences | None" = None) -> Iterator[Tensor]:
        """One pass in random order: the rows of each minibatch, or which of `sequences` it has.

        There are fewer than `count` if any would be empty. With shards, each gets its part of
        every minibatch, which weights its gradient until the next is drawn.
        """
        size, shard = len(sequences or self), current_shard()
        order = torch.randperm(size, device=self._device)
        sizes = gather("a pass over its steps", size)
        parts = order.tensor_split(count := min(count, sum(sizes)))
        if shard and min(sizes) < count:  # Dealt on from where the shard before left off.
            first = sum(sizes[: shard.index])
            parts = tuple(order[(number - first) % count :: count] for number in range(count))
        for chosen in parts:
            if shard:
                shard.weight = int(sequences._real[:, chosen].sum()) if sequences else len(chosen)
            try:
                yield chosen if len(chosen) else order[:1]  # It takes the step, with no weight.
            finally:
                if shard:
                    shard.weight = len(self)

    @functools.cached_property
    def inputs(self) -> Tree:
        """The observations, as the actor saw them when it acted."""
        return self._gather(self._for_actor.inputs, "observations")

    @functools.cached_property
    def critic_inputs(self) -> Tree:
        """As `inputs`, with the keys that only a critic sees."""
        if self._for_critic is self._for_actor:
            return self.inputs
        return self._gather(self._for_critic.inputs, "observations")

    @functools.cached_property
    def final_critic_inputs(self) -> Tree:
        """A row for each of `episodes`: its final observation."""
        inputs = [self._for_critic.inputs(final_reader(part)) for part in self._parts]
        return self.tensor(trees.concatenate(inputs))

    @functools.cached_property
    def masks(self) -> Any:
        """Which actions were allowed, or None if the env has no masks."""
        return self._gather(self._for_actor.masks, "infos") if self._for_actor.has_masks else None

    @functools.cached_property
    def samples(self) -> Any:
        """The actions as they were drawn, before any rescaling or clipping."""
        return self._gather(lambda reader: reader.extra("sample"), "actions")

    @functools.cached_property
    def log_probs(self) -> Any:
        """Of the samples, under the policy that drew them."""
        return self._gather(lambda reader: reader.extra("log_prob"), "rewards")

    def mean_rewards(self) -> Array:
        """The mean reward of each of `episodes`."""
        returns: Array = np.concatenate([part.returns() for part in self._parts])
        return returns / self._steps.lengths

    def returns(self, gamma: float) -> Array:
        """Each step's discounted return, from the rewards alone.

        An episode that has not terminated continues at its mean reward.
        """
        future_steps = 1 / (1 - gamma) if gamma < 1 else 0
        return self.advantages(np.zeros(len(self)), self.mean_rewards() * future_steps, gamma, 1.0)

    def values(
        self, critic: Callable[..., Tensor], sequences: "Sequences | None" = None
    ) -> tuple[Array, Array]:
        """A critic's values of the steps and of the final observations, without gradients.

        With `sequences`, the critic reads the features of their memory, and after them its own
        inputs if there are `critic_keys`.
        """
        inputs: Any = sequences.all_features() if sequences else None
        if not inputs or self._for_critic is not self._for_actor:
            own = self.critic_inputs, self.final_critic_inputs
            inputs = [torch.cat(x, dim=1) for x in zip(inputs, own, strict=True)] if inputs else own
        values, finals = (self._as_values(in_chunks(critic, x)) for x in inputs)
        return values, finals

    def log_probs_under(
        self, actor: Callable[..., Any], sequences: "Sequences | None" = None
    ) -> Tensor:
        """Of the samples, under an actor as it is now, without gradients."""

        def log_probs(part: Tree) -> Tensor:
            return actor(part["inputs"], part["samples"], part.get("masks"))[0]  # type: ignore[no-any-return]

        inputs = sequences.all_features()[0] if sequences else self.inputs
        masks = {} if self.masks is None else {"masks": self.masks}
        return in_chunks(log_probs, {"inputs": inputs, "samples": self.samples, **masks})

    def advantages(self, values: Values, final_values: Values, gamma: float, lam: float) -> Values:
        """Generalized advantage estimates: a tensor from tensors, and an array from arrays.

        A terminated episode has no future. A truncated or cut one continues at its final value.
        Add `values` to the result for a critic's targets.
        """
        steps, parts, is_tensor = self._steps, self._parts, isinstance(values, Tensor)
        given: Any = values, final_values
        now, finals = (x.detach().cpu().numpy() if is_tensor else x for x in given)
        fits = now.shape == (steps.steps,) and finals.shape == (len(steps),)
        if fits and isinstance(parts[0], Rollout) and parts[0].shape[1] >= _FEWEST_SCANNED:
            result = cast(Rollouts, steps).advantages(now, finals, gamma, lam)
        else:
            rewards = np.concatenate([part.table["rewards"][part.step_rows] for part in parts])
            result = losses.gae(rewards, now, finals, steps.lengths, steps.terminated, gamma, lam)
        return cast(Values, self.tensor(result) if is_tensor else result)

    def tensor(self, array: Tree) -> Any:
        """A copy on the task's device, with floats as float32."""
        return to_tensors(array, self._device)

    @property
    def _batch(self) -> Batch:
        """For replay and for sequences."""
        return self._steps.to_batch()

    def _as_values(self, outputs: Tensor) -> Array:
        return outputs.cpu().numpy().astype(np.float64)

    @property
    def _parts(self) -> Sequence[Batch | Rollout]:
        return self._steps.parts if isinstance(self._steps, Rollouts) else [self._steps]

    def _gather(self, read: Callable[[TableReader], Tree], column: str) -> Tree:
        """What `read` gives for every step, as tensors. It reads about as much as that column."""

        def allocate(leaf: Array) -> Tensor:
            return to_tensors(leaf[:0]).new_empty((len(self), *leaf.shape[1:]))  # type: ignore[no-any-return]

        tensors, done = None, 0
        for part in self._parts:
            size = max(64, _CACHED_BYTES // max(1, trees.row_bytes(part.table[column])))
            for start in range(0, part.steps, size):
                rows = part.step_rows[start : start + size]
                values = read(TableReader(part, rows))
                if tensors is None:
                    tensors = trees.tree_map(allocate, values)
                    arrays = trees.tree_map(Tensor.numpy, tensors)
                trees.put(arrays, slice(done, done + len(rows)), values)
                done += len(rows)
        return trees.tree_map(lambda tensor: tensor.to(self._device), tensors)


class TimeLimitBootstrap:
    """Keeps a critic from diverging through its own values at a time limit.

    No step starts from the observation at which an episode is truncated, so the critic only
    extrapolates there. If episodes are short beside the discount's horizon, its guess comes back
    as the target of the steps before, and grows with every update.

    Values that vary no more than those of first observations cannot grow so, since the episodes
    then bring as much variance in as they take out. Final values that stray further are drawn
    towards the mean first value. At least the share `1 - gamma ** length` of their distance is
    kept, which is nearly all of it for a long episode.

    The end of a very short fragment is an extrapolation too, so every final value is also kept
    within what the rewards so far could add up to.
    """

    def __init__(self) -> None:
        self._first_values = np.zeros(0)
        """Of the latest experience in which any episode began."""
        self._reward_range = 0.0, 0.0

    def __call__(
        self, experience: Experience, values: Array, final_values: Array, gamma: float
    ) -> Array:
        """The final values to give to `experience.advantages`."""
        batch, (lowest, highest) = experience._steps, self._reward_range
        for rewards in (part.table["rewards"] for part in experience._parts):
            lowest, highest = min(lowest, float(rewards.min())), max(highest, float(rewards.max()))
        first_rows = (np.cumsum(batch.lengths) - batch.lengths)[batch.starts == 0]
        at_limit = ~batch.terminated & (batch.truncated | (not experience._continues))
        first_values, final_values = _on_host(values[first_rows]), _on_host(final_values)
        own = lowest, highest, first_values, final_values[at_limit]
        lows, highs, firsts, lasts = zip(*gather("its time limits", own), strict=True)
        self._reward_range, limit_values = (min(lows), max(highs)), np.concatenate(lasts)
        if gamma < 1:
            bounds = np.divide(self._reward_range, 1 - gamma)
            final_values, limit_values = final_values.clip(*bounds), limit_values.clip(*bounds)
        if any(map(len, firsts)):
            self._first_values = np.concatenate(firsts)
        if not (len(limit_values) and len(self._first_values)):
            return final_values
        centre = self._first_values.mean()
        distances = final_values - centre
        spread = np.sqrt(np.square(limit_values - centre).mean())
        if spread <= self._first_values.std():
            return final_values
        least = 1 - gamma ** (batch.starts + batch.lengths)
        kept = np.maximum(self._first_values.std() / spread, least)
        return np.where(at_limit, centre + kept * distances, final_values)

    def state_dict(self) -> dict[str, Any]:
        return {"first_values": self._first_values, "reward_range": self._reward_range}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first_values, self._reward_range = state["first_values"], state["reward_range"]


class Sequences:
    """An iteration's steps, cut into sequences of at most `length`, for an actor's `memory`.

    Each starts from the state that the policy had there when it acted. Padding comes last, so it
    cannot reach a real step.
    """

    def __init__(self, experience: Experience, memory: Memory, length: int) -> None:
        batch, self._memory, tensor = experience._batch, memory, experience.tensor
        length = min(length, int(batch.lengths.max()))
        # A long piece's first sequence is cut short at random, so that the cuts fall anywhere.
        shifts = np.random.randint(length, size=len(batch)) * (batch.lengths > length)
        counts = -(-(batch.lengths + shifts) // length)
        pieces = np.repeat(np.arange(len(batch)), counts)
        finals = batch.final_rows[pieces]
        starts = finals - batch.lengths[pieces]
        ends = starts - shifts[pieces] + trees.ranges(np.ones_like(counts), counts) * length
        firsts, ends = np.maximum(ends - length, starts), np.minimum(ends, finals)
        window = firsts + np.arange(length + 1)[:, None]
        rows = np.minimum(window, ends)
        inputs = experience._for_actor.inputs(TableReader(batch, rows.reshape(-1)))
        self._inputs = trees.tree_map(lambda x: tensor(x).unflatten(0, rows.shape), inputs)
        self._states = tensor(batch.table["extras"]["memory"][firsts])
        self._real = tensor(window[:-1] < ends)
        self._steps = tensor(np.searchsorted(batch.step_rows, rows[:-1]))
        lasts = np.cumsum(counts) - 1
        self._finals = tensor((finals - firsts)[lasts]), tensor(lasts)

    def __len__(self) -> int:
        return len(self._states)

    def features(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Which steps the chosen sequences hold, and the features of each."""
        real = self._real[:, chosen]
        return self._steps[:, chosen][real], self._unroll(chosen, len(real))[real]

    @torch.no_grad()
    def all_features(self) -> tuple[Tensor, Tensor]:
        """Of every step, in order, and of each piece's final observation."""
        rows = len(self._real) + 1
        chunks = torch.arange(len(self)).split(max(1, 2 * _ROWS_AT_ONCE // rows))
        features = torch.cat([self._unroll(chunk, rows) for chunk in chunks], dim=1)
        return features[:-1].transpose(0, 1)[self._real.T], features[self._finals]

    def _unroll(self, chosen: Tensor, steps: int) -> Tensor:
        inputs = trees.tree_map(lambda x: x[:steps, chosen].flatten(0, 1), self._inputs)
        return self._memory(inputs, self._states[chosen])[0].unflatten(0, (steps, -1))  # type: ignore[no-any-return]


def _on_host(values: Array | Tensor) -> Array:
    return values.double().numpy(force=True) if isinstance(values, Tensor) else values


@torch.no_grad()
def in_chunks(network: Callable[[Tree], Tensor], inputs: Tree) -> Tensor:
    columns = trees.leaves(inputs)
    most = _ROWS_AT_ONCE if columns[0].is_cpu else _ROWS_AT_ONCE_ON_A_GPU
    rows = min(most, max(1, _VALUES_AT_ONCE // sum(x.shape[1:].numel() for x in columns)))
    starts = range(0, len(columns[0]), rows)
    return torch.cat([network(trees.take(inputs, slice(at, at + rows))) for at in starts])
