"""Reads a run's `data` or `demos` as its policy would have met them, or says why it cannot."""

import logging

import numpy as np

from flame_rl.connectors import EndAtLostLife
from flame_rl.connectors.actions import natural_ranges
from flame_rl.connectors.pipelines import Preprocessor
from flame_rl.data.batch import Batch
from flame_rl.data.recordings import Recording, RecordingChecker, far_outside
from flame_rl.data.rollout import TableReader
from flame_rl.errors import InputError
from flame_rl.policy.spec import PolicySpec
from flame_rl.spaces import ActionLayout
from flame_rl.spaces.checks import InvalidValue
from flame_rl.storage.data_spec import DataSpec

_JOINED_AT_ONCE = 256
"""Episodes. A short one's arrays take far more memory than its values."""

log = logging.getLogger("flame")


def load_data(
    data: DataSpec, spec: PolicySpec, preprocessor: Preprocessor, has_memory: bool
) -> Batch:
    """Whole episodes, with the extras "sample" and "env_reward"."""
    checker = RecordingChecker(spec.observation_space, spec.action_space)
    layout = ActionLayout(spec.action_space)
    ranges, bounds = spec.action_ranges(), natural_ranges(spec.action_space)
    if ranges is not None and (ranges != bounds)[layout.bounded].any():
        raise InputError(
            f"With {data.name}, a policy's actions must span the env's bounds, and those of this "
            f"one, or of its init, span {ranges.tolist()!s:.80}. Set action_range=[] to stretch "
            "them to the bounds."
        )
    keys = dict.fromkeys((*preprocessor.info_keys, *spec.info_keys))
    joined: list[Batch] = []
    batches = []
    for recording in data.recordings():
        _check_context(recording, preprocessor, has_memory or bool(preprocessor.lookback))
        table = (batch := checker.batch(recording, keys)).table
        samples = preprocessor.samples_of(table["actions"], is_clipped=True)
        samples[-1] = 0
        table["extras"] = {"sample": samples, "env_reward": table["rewards"].copy()}
        if preprocessor.has_masks:
            _check_masks(recording, batch, preprocessor, layout)
        batches.append(batch)
        if len(batches) == _JOINED_AT_ONCE:
            joined.append(Batch.join(batches))
            batches.clear()
    whole = Batch.join(joined + batches)
    if problem := far_outside(spec.observation_space, whole.table["observations"]):
        log.warning("In %s, %s. Check that the data is in the env's units.", data.name, problem)
    return whole


def _check_context(recording: Recording, preprocessor: Preprocessor, reads_past: bool) -> None:
    """That it has all that the policy reads beside an observation."""
    if recording.start and reads_past:
        raise InputError(
            f"In {recording.place}, the first step is step {recording.start}, and the policy "
            "reads earlier ones. Join the pieces of each episode with Episode.concatenate."
        )
    for key in (key for key in preprocessor.info_keys if key not in recording.infos):
        raise InputError(
            f"In {recording.place}, there is no info[{key!r}], which is the env's action mask. "
            "Record the data with its infos, or set masks=none."
        )
    reads_lives = any(isinstance(each, EndAtLostLife) for each in preprocessor.pipelines.learner)
    if reads_lives and "lives" not in recording.infos:
        raise InputError(
            f"In {recording.place}, there is no info['lives'], which EndAtLostLife reads. Record "
            "the data with that key, or put end_at_lost_life=false in an atari: env's env_kwargs."
        )


def _check_masks(
    recording: Recording, batch: Batch, preprocessor: Preprocessor, layout: ActionLayout
) -> None:
    try:
        masks = preprocessor.masks(TableReader(batch, batch.step_rows))
        assert masks is not None
        chosen = batch.table["extras"]["sample"][:-1, layout.continuous :].astype(np.int64)
        places = layout.places[np.arange(len(layout.counts)), chosen]
        if not (allowed := np.take_along_axis(masks, places, 1).all(axis=1)).all():
            problem = "the mask rules out the action. Leave that episode out, or set masks=none"
            if isinstance(batch.table["actions"], dict):
                problem += ". Give an Episode a dict mask in the order of the action space's keys"
            raise InvalidValue(problem, int(allowed.argmin()))
    except InvalidValue as invalid:
        step = recording.start + invalid.row
        raise InputError(f"In {recording.place}, at step {step}: {invalid}.") from None
