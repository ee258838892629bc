"""Turns a live Stable-Baselines3 model into a policy of our built-in networks and connectors.

What the two libraries do differently is folded into the weights: the order of keys, frames and
channels, the scale of pixels, and the unit of actions.
"""

import logging
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from flame_rl.connectors import (
    ClipActions,
    Flatten,
    NormalizeObservations,
    Pipelines,
    RescaleActions,
)
from flame_rl.connectors.actions import natural_ranges
from flame_rl.connectors.observations import FlatEncoder
from flame_rl.connectors.pipelines import Preprocessor, customize
from flame_rl.conversion.sb3_networks import (
    Layer,
    Sb3Actor,
    read_actor,
    read_twin_critics,
    refusal,
    sb3_name,
)
from flame_rl.conversion.sb3_observations import (
    ObservationPath,
    Parts,
    is_byte_image,
    parts_of,
    whole_of,
)
from flame_rl.errors import InputError
from flame_rl.policy.distributions import FOR_INIT, Weights
from flame_rl.policy.numpy_networks import ACTIVATIONS
from flame_rl.policy.policy import Policy
from flame_rl.policy.spec import NetworkSpec, PolicySpec
from flame_rl.spaces import Array, Space, as_tree, categories, has_bounds, leaves, plain, trees
from flame_rl.spaces.images import ImageRule, is_image, pixel_scale

_ENCODER_LAYERS = (0, 2, 4, 7)
"""Where an ImageEncoder has its three convolutions and its linear layer."""
_FARTHEST_FOLDED_BOUND = 10.0
"""Weights that are divided by a wider range lose digits, and a gradient step would swamp them."""
_LEAST_TEMPERATURE = 1e-9
_TRIAL_STEPS, _TOLERANCE, _LEAST_AGREEMENT = 32, 1e-2, 0.9
"""Loose enough for a GPU's rounding, and for a near tie between two choices."""

log = logging.getLogger("flame")


def from_sb3(model: Any, normalizer: Any = None) -> Policy:
    """A Policy that acts as a Stable-Baselines3 model does, on the env's raw observations.

    It does the work of the model's VecNormalize, VecFrameStack and VecTransposeImage, and needs
    nothing of that library afterwards. What it cannot reproduce, it refuses.

    Args:
        model: A PPO, A2C, SAC, TD3, DDPG or DQN. Load a stored one with its env, as in
            `PPO.load(path, env)`, since its file does not say how that was wrapped.
        normalizer: The VecNormalize that it was trained under. The default is that of its env, if
            there is one. False says that its observations were not normalized.
    """
    if not any(sb3_name(each) == "BaseAlgorithm" for each in type(model).__mro__):
        raise InputError(
            f"from_sb3 takes a live Stable-Baselines3 model, not {model!r:.60}. Load a stored one "
            "with that library, as in PPO.load(path, env)."
        )
    actor = read_actor(model.policy)
    image_keys = [key for key, layers in actor.encoders.items() if layers]
    path = ObservationPath(model, normalizer, image_keys)
    action_space = plain(model.action_space)
    _check_spaces(path.space, action_space, actor.head)
    episode = _trial_episode(path)
    seen = path.as_the_model_sees(episode)
    if actor.sde_stds is not None:
        actor.log_std = _mean_sde_log_std(model, actor, seen)

    spec = _spec_without_network(path, action_space, actor, image_keys)
    preprocessor = spec.preprocessor()
    weights = _normalizer_state(path, preprocessor)
    encoders = _encoders(model, actor, path, preprocessor.input_space)
    actor.layers[0] = _reading_our_inputs(actor.layers[0], model, actor, path)
    weights |= _critics(model, actor, path)
    weights |= _fold_outputs(model, actor, spec, path.normalizer)
    for name, layer in encoders.items():
        weights |= _named(f"actor.body.encoders.{name}", layer)
    for index, layer in enumerate(actor.layers):
        weights |= _named(f"actor.body.{'mlp.' if encoders else ''}layers.{index}", layer)
    *hidden, outputs = (len(layer.bias) for layer in actor.layers)
    spec.network = NetworkSpec(
        "cnn" if encoders else "mlp",
        actor.head,
        outputs,
        tuple(hidden),
        actor.activation,
        image_features=len(actor.encoders[image_keys[0]][-1].bias) if encoders else 0,
    )
    policy = Policy(spec, weights)
    _check_agreement(policy, episode, model.predict(seen, deterministic=True)[0])
    return policy


def _check_spaces(observation_space: Space, action_space: Space, head: str) -> None:
    for leaf in (*leaves(as_tree(observation_space)), action_space):
        if not isinstance(leaf, spaces.Box) and categories(leaf)[0].any():
            raise InputError(
                f"Stable-Baselines3 counts the choices of {leaf} from 0, so the model does not "
                "mean what the env does. Wrap the env so that they start at 0, and load the model "
                "with that space."
            )
    if isinstance(action_space, spaces.Box):
        if action_space.dtype.kind != "f":
            raise refusal(f"the fractions that it gives as actions for {action_space}")
        if head != "stochastic" and not has_bounds(action_space).all():
            raise refusal(f"a tanh that is stretched over all of {action_space}")


def _spec_without_network(
    path: ObservationPath, action_space: Space, actor: Sb3Actor, image_keys: list[str | None]
) -> PolicySpec:
    """Its connectors are those of a run that is given the path's, so `init=` can rebuild them."""
    defaults = Pipelines([NormalizeObservations(), Flatten()] if path.statistics else [Flatten()])
    if isinstance(action_space, spaces.Box):
        ranges = natural_ranges(action_space)
        is_far = abs(ranges).max(axis=1) > _FARTHEST_FOLDED_BOUND
        rescaler = RescaleActions()
        if actor.head == "stochastic" and is_far.any():
            rescaler = RescaleActions(np.where(is_far[:, None], [-1.0, 1.0], ranges).tolist())
        defaults.policy_to_env = [rescaler, ClipActions()]
    rules: Parts = dict.fromkeys(path.places, "none")
    for key in image_keys:
        rules[key] = _image_rule(path.places[key], parts_of(path.space)[key].shape)
    images: ImageRule = whole_of(rules) if image_keys else "none"
    spec = PolicySpec(path.space, action_space, defaults, customize(defaults, path.connectors))
    spec.images, spec.is_converted = images, True
    spec.keeps_normalizers = True  # It saw whatever the env's own Gymnasium wrappers gave.
    return spec


def _image_rule(places: Array, shape: tuple[int, ...]) -> str:
    """The one by which our CNN sees the same planes, in some order. `shape` is that of a frame."""
    theirs, frames = places[places[:, 0, 0].argsort()], np.arange(places.size).reshape(-1, *shape)
    for rule, ours in (("channels_first", frames), ("channels_last", np.moveaxis(frames, -1, 1))):
        if np.array_equal(theirs, ours.reshape(-1, *ours.shape[-2:])):
            return rule
    raise refusal("frames that are stacked along an image's height or width")


def _normalizer_state(path: ObservationPath, preprocessor: Preprocessor) -> Weights:
    for normalizer in preprocessor.normalizers.values():
        keys = [key for key in path.places if key in path.statistics]
        for number, key in enumerate(keys):
            for name, values in zip(("mean", "variance"), path.statistics[key], strict=True):
                shape = normalizer.state[f"{name}{number}"].shape
                normalizer.state[f"{name}{number}"] = values.astype(np.float64).reshape(shape)
        count = parts_of(path.normalizer.obs_rms)[keys[0]].count
        normalizer.state |= {"count": round(count), "epsilon": float(path.normalizer.epsilon)}
    return {f"connectors.{key}": value for key, value in preprocessor.state_dict().items()}


def _reading_our_inputs(first: Layer, model: Any, actor: Sb3Actor, path: ObservationPath) -> Layer:
    """An MLP's first layer, for features in Flatten's order. A critic's actions stay last."""
    seen, columns, start = parts_of(model.observation_space), {}, 0
    for key, layers in actor.encoders.items():
        width = len(layers[-1].bias) if layers else FlatEncoder(seen[key]).size
        columns[key] = first.weight[:, start : start + width]
        if not layers and isinstance(seen[key], spaces.Box):
            order = path.places[key].ravel().argsort()
            columns[key] = columns[key][:, order] * _input_scale(model, key)
        start += width
    flat = [columns[key] for key in path.places if not actor.encoders[key]]
    images = [columns[key] for key in path.places if actor.encoders[key]]
    return Layer(np.hstack([*flat, *images, first.weight[:, start:]]), first.bias)


def _input_scale(model: Any, key: str | None) -> float:
    is_bytes = is_byte_image(parts_of(model.observation_space)[key])
    return 1 / 255 if is_bytes and model.policy.normalize_images else 1.0


def _encoders(
    model: Any, actor: Sb3Actor, path: ObservationPath, inputs: Space
) -> dict[str, Layer]:
    """The layers of our Encoders, by name. `inputs` is the space that Flatten gives."""
    keys, encoders = [key for key in path.places if actor.encoders[key]], {}
    boxes = [(index, box) for index, box in enumerate(leaves(as_tree(inputs))) if is_image(box)]
    for key, (index, box) in zip(keys, boxes, strict=True):
        first, *rest = actor.encoders[key]
        first = _first_convolution(first, path.places[key], box, _input_scale(model, key))
        for position, layer in zip(_ENCODER_LAYERS, [first, *rest], strict=True):
            encoders[f"{index}.layers.{position}"] = layer
    return encoders


def _first_convolution(theirs: Layer, places: Array, box: spaces.Box, scale: float) -> Layer:
    """For our order of channels, and pixels that are scaled by their bounds. It has no padding."""
    low, span = pixel_scale(box)
    weight = theirs.weight[:, places[:, 0, 0].argsort()] * scale
    return Layer(weight * span, theirs.bias + low * weight.sum(axis=(1, 2, 3)))


def _fold_outputs(model: Any, actor: Sb3Actor, spec: PolicySpec, normalizer: Any) -> Weights:
    """Has the MLP's last layer give what our head reads. Returns the head's own weights."""
    if actor.mean_limit:
        _clip_means(actor)
    weight, bias = actor.layers[-1]
    own: dict[str, Any] = {}
    if actor.head == "greedy":
        own["epsilon"] = model.exploration_rate
        weight, bias = weight * _reward_unit(normalizer), bias * _reward_unit(normalizer)
    elif actor.head == "deterministic":
        own["noise_std"] = 0.0
    elif actor.head == "squashed":
        if actor.log_std is not None:
            weight, bias = np.vstack([weight, 0 * weight]), np.hstack([bias, actor.log_std])
    elif (ranges := spec.action_ranges()) is not None:  # Its Gaussians are in the env's units.
        middles, radii = ranges.mean(axis=1), (ranges[:, 1] - ranges[:, 0]) / 2
        radii = np.where(radii > 0, radii, 1.0)
        weight, bias = weight / radii[:, None], (bias - middles) / radii
        assert actor.log_std is not None
        own["log_std"] = actor.log_std - np.log(radii)
    elif isinstance(spec.action_space, spaces.MultiBinary):  # A logit of 0 for each "off".
        before_each = np.arange(len(bias))
        weight, bias = np.insert(weight, before_each, 0, axis=0), np.insert(bias, before_each, 0)
    actor.layers[-1] = Layer(weight, bias)
    return {f"actor.{name}": np.array(value, np.float32) for name, value in own.items()}


def _critics(model: Any, actor: Sb3Actor, path: ObservationPath) -> Weights:
    """SAC's or TD3's, in the env's units, for `init=`. New ones would undo the actor at once."""
    critics, unit = read_twin_critics(model.policy, actor), _reward_unit(path.normalizer)
    if not critics:
        return {}
    for layers in critics:
        layers[0] = _reading_our_inputs(layers[0], model, actor, path)
        layers[-1] = Layer(layers[-1].weight * unit, layers[-1].bias * unit)
    state: dict[str, Any] = {}
    for index, twins in enumerate(zip(*critics, strict=True)):
        state[f"critics.weight{index}"] = [layer.weight.T for layer in twins]
        state[f"critics.bias{index}"] = [layer.bias[None] for layer in twins]
    if actor.head == "squashed":
        is_fixed = model.log_ent_coef is None
        temperature = model.ent_coef_tensor if is_fixed else model.log_ent_coef.exp()
        state["log_temperature.0"] = math.log(max(temperature.item() * unit, _LEAST_TEMPERATURE))
    weights = {f"{FOR_INIT}{name}": np.array(x, np.float32) for name, x in state.items()}
    return weights | {f"{FOR_INIT}gamma": np.array(float(model.gamma))}


def _reward_unit(normalizer: Any) -> float:
    """What the model's values must be multiplied by, to be in the env's own units."""
    if normalizer is None or not normalizer.norm_reward:
        return 1.0
    return math.sqrt(normalizer.ret_rms.var + normalizer.epsilon)


def _clip_means(actor: Sb3Actor) -> None:
    """By one more layer, since x clipped to [-c, c] is relu(x + c) - relu(x - c) - c."""
    if actor.activation != "relu":
        raise refusal(f"gSDE's clip_mean with the activation {actor.activation}, only with ReLU")
    (weight, bias), limit = actor.layers[-1], actor.mean_limit
    identity = np.eye(len(bias))
    actor.layers[-1:] = [
        Layer(np.vstack([weight, weight]), np.hstack([bias + limit, bias - limit])),
        Layer(np.hstack([identity, -identity]), np.full(len(bias), -limit)),
    ]


def _mean_sde_log_std(model: Any, actor: Sb3Actor, seen: Any) -> Array:
    """Of plain Gaussians that are as wide as gSDE's noise is on average."""
    log.warning(
        "The model explores by gSDE. The policy has its deterministic actions, but samples with "
        "plain Gaussian noise of about the same size."
    )
    policy, observations = model.policy, model.policy.obs_to_tensor(seen)[0]
    if hasattr(policy, "actor"):
        features = policy.actor.extract_features(observations, policy.actor.features_extractor)
    else:
        features = policy.extract_features(observations)
        features = features[0] if isinstance(features, tuple) else features  # The actor's.
    latent = features.detach().cpu().double().numpy()
    for weight, bias in actor.layers[:-1]:
        latent = ACTIVATIONS[actor.activation](latent @ weight.T + bias)
    assert actor.sde_stds is not None
    variances = np.square(latent).mean(axis=0) @ np.square(actor.sde_stds)
    return np.asarray(np.log(variances + 1e-6) / 2)


def _named(name: str, layer: Layer) -> Weights:
    return {
        f"{name}.{part}": np.ascontiguousarray(values, np.float32)
        for part, values in layer._asdict().items()
    }


def _trial_episode(path: ObservationPath) -> Parts:
    """Made-up raw observations, with a row for each step. They are like those seen, if known."""
    rng, episode = np.random.default_rng(0), {}
    for key, space in parts_of(path.space).items():
        shape = (_TRIAL_STEPS, *space.shape)
        if not isinstance(space, spaces.Box):
            values = rng.integers(categories(space)[1].reshape(space.shape), size=shape)
        elif is_byte_image(space):
            values = rng.integers(256, size=shape)
        else:
            mean, variance = np.clip(0.0, space.low, space.high), np.ones(space.shape)
            if key in path.statistics:  # Those of the last frame, if frames were stacked first.
                mean, variance = (x.reshape(-1, *space.shape)[-1] for x in path.statistics[key])
            values = rng.normal(mean, np.sqrt(variance), shape).clip(space.low, space.high)
        episode[key] = values.astype(space.dtype)
    return episode


def _check_agreement(policy: Policy, episode: Parts, expected: Array) -> None:
    """Against code of the user's that reading the layers has not shown, such as a hook."""
    steps = (trees.take(whole_of(episode), step) for step in range(_TRIAL_STEPS))
    actions = np.array([policy.act(observation, deterministic=True) for observation in steps])
    policy.reset()
    ranges, expected = policy._spec.action_ranges(), expected.reshape(_TRIAL_STEPS, -1)
    units = 1.0 if ranges is None else (ranges[:, 1] - ranges[:, 0]) / 2
    errors = abs(actions.reshape(expected.shape) - expected.astype(np.float64))
    agrees = (errors <= _TOLERANCE * units + 1e-4 * abs(expected)).all(axis=1)
    if agrees.mean() < _LEAST_AGREEMENT:
        raise refusal(
            f"this model, whose predict differs from what its layers give on {(~agrees).sum()} of "
            f"{_TRIAL_STEPS} observations"
        )
