"""Reads the layers that a Stable-Baselines3 model acts with. That library is never imported."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from flame_rl.errors import InputError
from flame_rl.spaces import Array

_POLICIES = ("ActorCriticPolicy", "SACPolicy", "TD3Policy", "DQNPolicy")
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "ELU": "elu"}
_MAY_OVERRIDE = {"_get_constructor_parameters", "_abc_impl"}


class Layer(NamedTuple):
    """A linear or convolutional layer, in float64. Its outputs are on the first axis."""

    weight: Array
    bias: Array


@dataclass
class Sb3Actor:
    """The part of a model that turns preprocessed observations into actions.

    Attributes:
        head: The name of our distribution that reads its outputs as the model does.
        encoders: For each key of the observation, in the order in which their features are joined:
            the layers of its NatureCNN, or none if it is flattened. None is the key of a non-Dict.
        layers: Those of the MLP, whose last gives logits, values, or means and any log_stds.
        log_std: Of Gaussians whose width does not depend on the observation.
        sde_stds: With gSDE, [features, actions]: those of the noise on the last layer's weights.
        mean_limit: What the means are clipped to, unless it is 0.
    """

    head: str
    encoders: dict[str | None, list[Layer]]
    layers: list[Layer] = field(default_factory=list)
    activation: str = "relu"
    log_std: Array | None = None
    sde_stds: Array | None = None
    mean_limit: float = 0.0


def refusal(what: str) -> InputError:
    return InputError(
        f"from_sb3 cannot convert {what}. To clone the model instead, record it with "
        "flame_rl.collect(env, lambda obs: model.predict(obs)[0], out=FOLDER), and train bc with "
        "data=FOLDER."
    )


def sb3_name(thing: Any) -> str:
    """Of its class, if that is Stable-Baselines3's own. Otherwise it is empty."""
    kind = thing if isinstance(thing, type) else type(thing)
    return kind.__name__ if kind.__module__.startswith("stable_baselines3.") else ""


def read_actor(policy: Any) -> Sb3Actor:
    """From a `model.policy`. It refuses what our networks cannot compute."""
    kind = _kind_of(policy)
    if kind == "ActorCriticPolicy":
        head = "squashed" if policy.squash_output else "stochastic"
        actor = Sb3Actor(head, _encoders(policy.pi_features_extractor))
        _read_mlp(actor, [*policy.mlp_extractor.policy_net, policy.action_net])
        if policy.use_sde:
            actor.sde_stds = _array(policy.action_dist.get_std(policy.log_std))
        elif isinstance(policy.action_space, spaces.Box):
            actor.log_std = _array(policy.log_std)
    elif kind == "SACPolicy":
        theirs = policy.actor
        actor, means = Sb3Actor("squashed", _encoders(theirs.features_extractor)), theirs.mu
        if theirs.use_sde:
            actor.sde_stds = _array(theirs.get_std())
            if theirs.clip_mean > 0:
                actor.mean_limit, means = float(theirs.clip_mean), means[0]
        _read_mlp(actor, [*theirs.latent_pi, means])
        if not theirs.use_sde:
            pairs = zip(actor.layers[-1], _layer(theirs.log_std), strict=True)
            actor.layers[-1] = Layer(*map(np.concatenate, pairs))
    elif kind == "TD3Policy":
        actor = Sb3Actor("deterministic", _encoders(policy.actor.features_extractor))
        _read_mlp(actor, [*policy.actor.mu][:-1])  # Less its tanh, which is our head's.
    else:
        actor = Sb3Actor("greedy", _encoders(policy.q_net.features_extractor))
        _read_mlp(actor, [*policy.q_net.q_net])
    return actor


def read_twin_critics(policy: Any, actor: Sb3Actor) -> list[list[Layer]]:
    """The layers of SAC's or TD3's two critics, or none unless they are MLPs like the actor."""
    networks = getattr(getattr(policy, "critic", None), "q_networks", ())
    if len(networks) != 2 or any(actor.encoders.values()):
        return []
    for network in networks:
        names = [_ACTIVATIONS.get(name, name) for name in map(_torch_name, network)]
        if names != ["Linear", actor.activation] * (len(names) // 2) + ["Linear"]:
            return []
    return [[_layer(module) for module in network[::2]] for network in networks]


def _kind_of(policy: Any) -> str:
    """A subclass passes if it only chooses the arguments of one that we know."""
    classes = type(policy).__mro__
    known = next((each for each in classes if sb3_name(each) in _POLICIES), None)
    own = [each for each in classes if not sb3_name(each) and each not in (known or object).__mro__]
    names = {name for each in own for name in vars(each) if not name.startswith("__")}
    if known is None or any(hasattr(known, name) for name in names - _MAY_OVERRIDE):
        raise refusal(
            f"the policy {type(policy).__name__}, only those that come with PPO, A2C, SAC, TD3, "
            "DDPG and DQN"
        )
    return known.__name__


def _encoders(extractor: Any) -> dict[str | None, list[Layer]]:
    is_combined = sb3_name(extractor) == "CombinedExtractor"
    parts = dict(extractor.extractors.items()) if is_combined else {None: extractor}
    encoders: dict[str | None, list[Layer]] = {}
    for key, part in parts.items():
        if sb3_name(part) == "NatureCNN":
            encoders[key] = [_layer(x) for x in (*part.cnn, *part.linear) if hasattr(x, "weight")]
        elif sb3_name(part) == "FlattenExtractor" or _torch_name(part) == "Flatten":
            encoders[key] = []
        else:
            raise refusal(f"the custom features extractor {type(part).__name__}")
    return encoders


def _read_mlp(actor: Sb3Actor, modules: list[Any]) -> None:
    """Linear layers must alternate with one activation."""
    for module in modules[::2]:
        if _torch_name(module) != "Linear":
            raise refusal(f"a network with the layer {module!r:.60}")
        actor.layers.append(_layer(module))
    for module in modules[1::2]:
        is_known = _torch_name(module) in _ACTIVATIONS and getattr(module, "alpha", 1) == 1
        if not is_known or type(module) is not type(modules[1]):
            raise refusal(f"the activation {module!r:.60}, only one of Tanh, ReLU and ELU")
        actor.activation = _ACTIVATIONS[_torch_name(module)]


def _torch_name(module: Any) -> str:
    return type(module).__name__ if type(module).__module__.startswith("torch.nn.") else ""


def _layer(module: Any) -> Layer:
    weight = _array(module.weight)
    return Layer(weight, np.zeros(len(weight)) if module.bias is None else _array(module.bias))


def _array(tensor: Any) -> Array:
    values: Array = tensor.detach().cpu().double().numpy().copy()
    if not np.isfinite(values).all():
        raise InputError("The model has NaN or infinite weights. Convert an earlier checkpoint.")
    return values
