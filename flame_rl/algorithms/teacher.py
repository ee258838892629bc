"""A stored policy that says what it would have done at each of another policy's steps."""

import copy
import hashlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flame_rl.algorithms.experience import Experience, Preprocessing, in_chunks
from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.data.batch import Batch, Table
from flame_rl.errors import ContractError, InputError
from flame_rl.nn.tensor_connectors import Constants, TensorPreprocessor, TensorStep
from flame_rl.nn.tensor_policy import TensorPolicy
from flame_rl.policy.batched import BatchedPolicy, StepHistory
from flame_rl.policy.policy import Policy
from flame_rl.spaces import Array, Tree, mismatch, trees
from flame_rl.spaces.checks import InvalidValue
from flame_rl.storage.policies import load_policy


class Teacher:
    """It sees the raw observations through its own connectors, and has its own memory of each
    episode. Keep it as an attribute, so that checkpoints hold that memory."""

    def __init__(self, given: Any, preprocessing: Preprocessing, student: Preprocessor) -> None:
        if not isinstance(given, Policy | str | os.PathLike) or not given:
            raise InputError(
                f"teacher must be a run folder, a policy file or a Policy, not {given!r:.60}. Give "
                "one as teacher= (--set teacher=FOLDER). from_sb3 makes a Policy of an SB3 model."
            )
        try:
            policy = given if isinstance(given, Policy) else load_policy(given)
        except InputError as error:
            raise InputError(
                f"The teacher cannot be loaded, from the working folder {os.getcwd()}. {error}"
            ) from None
        if problem := mismatch(policy, preprocessing.spec, bounds=False):
            raise InputError(
                f"The teacher is for another env: {problem}. Train on its env, and hide keys from "
                "the student with the connector HideKeys."
            )
        missing = {*policy._spec.info_keys} - {*preprocessing.spec.info_keys}
        if missing and policy._batched.preprocessor.has_own:
            raise InputError(f"The teacher may read {sorted(missing)}. Add them to info_keys.")
        self._given, self._stored = given, policy
        self._policy, self._student = BatchedPolicy(policy._spec), student
        self._policy.load(policy._weights)
        arrays = (np.ascontiguousarray(x).data for _, x in sorted(policy._weights.items()))
        self._fingerprint = hashlib.sha256(b"".join(map(bytes, arrays))).hexdigest()
        self._open: dict[str, Any] | None = None
        """The "seeds" of the unfinished episodes, and what it remembers of each."""
        self._on_device: Callable[[Tree], Tensor] | None = None
        if isinstance(preprocessing.actor, TensorPreprocessor) and _can_act_on_device(policy):
            self._on_device = _acting_on_device(policy, preprocessing, student)

    def samples(self, experience: Experience) -> Tensor:
        """Its deterministic action at each step, in the form of `experience.samples`."""
        if self._on_device:
            observations = experience._gather(lambda x: x.read("observations", 0), "observations")
            return in_chunks(self._on_device, observations)
        batch = experience._steps.to_batch()
        history = self._policy.history(batch.steps)
        if history.depth or history.memory.size:
            actions = self._in_order(batch)
        else:
            actions = self._act(history, batch.table, batch.step_rows)
        return experience.tensor(self._student.samples_of(actions, is_clipped=True))  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self._fingerprint, "open": self._open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise InputError(
                "The teacher has changed since this run began. Put the same one back, or start a "
                "new run from this one's policy with init= (--init)."
            )
        self._open = state["open"]

    def _in_order(self, batch: Batch) -> Tree:
        """Steps through all pieces side by side, from what it remembered of their episodes."""
        table, firsts = batch.table, batch.final_rows - batch.lengths
        actions = trees.zeros_like(table["actions"], len(table["rewards"]))
        history, pieces, ended = self._recall(batch), np.arange(len(batch)), []
        for step in range(batch.lengths.max()):
            rows = firsts[pieces] + step
            trees.put(actions, rows, self._act(history, table, rows))
            if history.depth:  # What happened is the student's action.
                history.steps[-1] = _step_at(table, rows)
            if (is_last := batch.lengths[pieces] == step + 1).any():
                known = {"elapsed": history.elapsed, "memory": history.memory}
                known |= {"seeds": batch.seeds[pieces], "steps": tuple(history.steps)}
                goes_on = is_last & ~(batch.terminated | batch.truncated)[pieces]
                ended.append(trees.take(known, goes_on))
                history.keep(~is_last)
                pieces = pieces[~is_last]
        self._open = trees.concatenate(ended)
        return trees.take(actions, batch.step_rows)

    def _recall(self, batch: Batch) -> StepHistory:
        history = self._policy.history(len(batch))
        blank = trees.zeros_like(_step_at(batch.table, np.arange(1)), len(batch))
        history.steps = [copy.deepcopy(blank) for _ in range(history.depth)]
        if self._open:
            _, ours, theirs = np.intersect1d(batch.seeds, self._open["seeds"], return_indices=True)
            known = trees.take(self._open, theirs)
            remembered = known["elapsed"], known["memory"], known["steps"]
            trees.put((history.elapsed, history.memory, tuple(history.steps)), ours, remembered)
        return history

    def _act(self, history: StepHistory, table: Table, rows: Array) -> Tree:
        observations, infos = trees.take((table["observations"], table["infos"]), rows)
        try:
            return self._policy.act(history, observations, infos, None)["actions"]
        except InvalidValue as invalid:
            raise ContractError(f"The teacher cannot act: {invalid}.") from None


def _can_act_on_device(policy: Policy) -> bool:
    """One that remembers goes through the steps in order, on the host."""
    preprocessor, network = policy._batched.preprocessor, policy._spec.network
    is_plain = not (preprocessor.has_own or preprocessor.lookback or preprocessor.info_keys)
    return is_plain and network.kind != "none" and not network.memory_size


def _acting_on_device(
    policy: Policy, preprocessing: Preprocessing, student: Preprocessor
) -> Callable[[Tree], Tensor]:
    teacher, constants = TensorPolicy.of(policy).to(preprocessing.device), Constants()
    units = TensorPolicy(preprocessing.spec, teacher.actor, student).to(preprocessing.device)
    student._rescaler()  # It refuses connectors that cannot be undone.

    def samples(observations: Tree) -> Tensor:
        step = TensorStep(observations, {}, None, torch.float32, constants)
        with torch.autocast(preprocessing.device.type, enabled=False):
            teacher.act(step)
        return units.samples_of(step.actions, is_clipped=True)

    return samples


def _step_at(table: Table, rows: Array) -> Table:
    """As a StepHistory keeps it."""
    rewards = table["extras"].get("env_reward", table["rewards"])
    step = {name: table[name] for name in ("observations", "infos", "actions")}
    return trees.take(step | {"extras": {"env_reward": rewards}}, rows)  # type: ignore[no-any-return]
