"""The mirror image of a rollout's steps on a device. See `rollout.symmetry`."""

import dataclasses

import torch

from flame_rl.data.tensor_batch import TensorBatch
from flame_rl.envs.tensors.batched import TensorBatchedEnv
from flame_rl.nn.tensor_policy import TensorPolicy
from flame_rl.rollout.symmetry import check_inverse
from flame_rl.spaces import Tree, trees

_ROWS_CHECKED = 4096


def mirrored(
    batch: TensorBatch, envs: TensorBatchedEnv, policy: TensorPolicy, checks: bool
) -> TensorBatch:
    table = batch.table
    real = table["observations"], policy.unclipped(table["extras"]["sample"])
    observations, actions = envs.mirror(*real)
    if checks:
        check_inverse(envs.name, _first_rows(real), _first_rows(envs.mirror(observations, actions)))
    samples = policy.samples_of(actions).index_fill_(0, batch.final_index, 0)
    columns = {"observations": observations, "extras": table["extras"] | {"sample": samples}}
    columns["actions"] = trees.tree_map(torch.Tensor.to, actions, table["actions"])
    return dataclasses.replace(batch, table=table | columns, seeds=batch.seeds + 1)


def _first_rows(tensors: Tree) -> Tree:
    return trees.tree_map(lambda x: x[:_ROWS_CHECKED].numpy(force=True), tensors)
