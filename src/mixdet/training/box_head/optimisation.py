"""Training the box head's network with JAX and optax. Only this module and `losses` import them."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
import optax

from mixdet.box_head.layers import Parameters
from mixdet.box_head.network import get_layer_shapes
from mixdet.box_head.primitives import Array
from mixdet.training.box_head.losses import compute_loss
from mixdet.training.box_head.plan import BATCH_SIZE, BoxHeadPlan
from mixdet.training.box_head.targets import compute_targets
from mixdet.training.box_head.view_cache import ViewCache
from mixdet.training.box_head.views import View
from mixdet.training.executor import ProgressExecutor
from mixdet.utils import hdf5, seeding

_LEARNING_RATE, _RATE_RANGE = 0.12, (0.003, 0.006)
"""The peak rate is `_LEARNING_RATE` over the square root of the step count, within that range."""
_WEIGHT_DECAY, _WARMUP_STEPS = 0.1, 20
_MAX_GRADIENT_NORM = 2.0
_AVERAGED_FRACTION = 0.08
"""The time constant of the weights' moving average, as a fraction of all steps."""
_CHECKPOINT_INTERVAL = 100
_STATISTICS_VIEW_COUNT = 40
_OUTPUT_LAYERS = ("dense", "steps", "iou2", "classes", "edge_embedding", "step_embedding")
_INITIAL_OBJECTNESS = -4.0


class _State(NamedTuple):
    parameters: Parameters
    """For standardised tokens."""
    averages: Parameters
    optimiser_state: Any


class NetworkTrainer:
    """Runs the steps of one schedule, with checkpoints in `directory`."""

    def __init__(
        self,
        plan: BoxHeadPlan,
        views: ViewCache,
        pretrained: Parameters | None,
        directory: Path,
        executor: ProgressExecutor,
    ) -> None:
        self._plan, self._views, self._directory, self._executor = plan, views, directory, executor
        rng, train = seeding.create_rng(plan.config.seed, "network"), plan.get_samples("train")
        sample = rng.permutation(len(train))[:_STATISTICS_VIEW_COUNT]
        tokens = np.vstack([views.read_tokens(train[i]) for i in sample], dtype=np.float32)
        self._mean, self._deviation = tokens.mean(axis=(0, 1)), tokens.std(axis=(0, 1)) + 1e-3
        parameters = _initialise_parameters(len(self._mean), len(plan.labels), rng)
        if pretrained:
            shared = {name: pretrained[name] for name in parameters.keys() & pretrained.keys()}
            parameters |= _transform_input(shared, self._deviation, self._mean)
        self._device = _start_cpu_device(executor.thread_count)
        state = _State(parameters, parameters, jax.jit(_create_optimiser(0.0).init)(parameters))
        self._state = jax.device_put(state, self._device)
        self._step = 0

    def train_until(self, stop: int, samples: Sequence[View], name: str) -> dict[str, np.ndarray]:
        """Continue on `samples` up to step `stop`, and return the averaged weights for raw tokens.

        `name` identifies the checkpoint and the progress bar.
        """
        plan, start, path = self._plan, self._step, self._directory / f"{name}.h5"
        if path.exists():
            self._load_checkpoint(path)
        rng = seeding.create_rng(plan.config.seed, "batches", name)
        epochs = range(math.ceil((stop - start) * BATCH_SIZE / len(samples)))
        order = [i for _ in epochs for i in rng.permutation(len(samples))]
        object_count = max(np.mean([plan.get_object_weights(view).sum() for view in samples]), 1)

        peak_rate = float(np.clip(_LEARNING_RATE / math.sqrt(plan.step_count), *_RATE_RANGE))

        def compute_view_gradients(position: int) -> Parameters:
            view = samples[order[position]]
            rng = seeding.create_rng(plan.config.seed, "targets", name, position)
            targets = compute_targets(plan, view, len(self._mean), rng)
            scales = targets.channel_scales / self._deviation
            tokens = _standardise_tokens(self._views.read_tokens(view), self._mean, scales)
            inputs = tokens, self._views.read_pixels(view), targets, np.float32(object_count)
            gradients = _compute_gradients(self._state.parameters, *inputs)
            return jax.block_until_ready(gradients)

        with self._executor.open_step(name) as (map_items, report_progress):
            while self._step < stop:
                first = (self._step - start) * BATCH_SIZE
                gradients = map_items(compute_view_gradients, range(first, first + BATCH_SIZE))
                self._step += 1
                remaining = 1 - (self._step - 1) / plan.step_count
                rate = peak_rate * min(self._step / _WARMUP_STEPS, remaining)
                weight = 1 / max(min(_AVERAGED_FRACTION * plan.step_count, self._step / 4), 1)
                self._state = _apply_gradients(self._state, list(gradients), rate, weight)
                if self._step % _CHECKPOINT_INTERVAL == 0 or self._step == stop:
                    leaves = dict(enumerate(jax.tree.leaves(self._state)))
                    hdf5.save_artifact(path, "checkpoint", leaves | {"step": self._step})
                report_progress((self._step - start) / (stop - start))
        averages = {name: np.asarray(array) for name, array in self._state.averages.items()}
        return _transform_input(averages, 1 / self._deviation, -self._mean / self._deviation)

    def _load_checkpoint(self, path: Path) -> None:
        stored = hdf5.load_artifact(path, "checkpoint")
        self._step = int(stored.pop("step"))
        leaves = [stored[str(index)] for index in range(len(stored))]
        self._state = jax.device_put(
            jax.tree.unflatten(jax.tree.structure(self._state), leaves), self._device
        )


def _start_cpu_device(thread_count: int) -> Any:
    """Return JAX's CPU. A process's first call sizes its thread pool, which changes no result."""
    with patch.dict(os.environ, PJRT_NPROC=str(thread_count)):
        return jax.devices("cpu")[0]


def _initialise_parameters(
    token_width: int, class_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    parameters, shapes = {}, get_layer_shapes(token_width)
    for name, shape in (shapes | {"classes": (shapes["input"][1], class_count)}).items():
        scale = (0.1 if name in _OUTPUT_LAYERS else 1) / math.sqrt(shape[0])
        parameters[f"{name}.weight"] = scale * rng.standard_normal(shape, np.float32)
        parameters[f"{name}.bias"] = np.zeros(shape[1], np.float32)
    parameters["dense.bias"][:] = _INITIAL_OBJECTNESS, 1, 1, 1, 1
    return parameters


def _transform_input(
    parameters: Parameters, scale: np.ndarray, offset: np.ndarray
) -> dict[str, np.ndarray]:
    """Return parameters that give for tokens x what `parameters` give for `scale` x + `offset`."""
    weight, bias = parameters["input.weight"], parameters["input.bias"]
    return {
        **parameters,
        "input.weight": scale[:, None] * weight,
        "input.bias": bias + offset @ weight,
    }


def _create_optimiser(rate: Array) -> optax.GradientTransformation:
    adamw = optax.adamw(rate, b2=0.98, weight_decay=_WEIGHT_DECAY)
    return optax.flatten(optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), adamw))


# The preset compiles sooner, and its code is no slower.
_compute_gradients = jax.jit(
    jax.grad(compute_loss), compiler_options={"xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE"}
)


@jax.jit
def _standardise_tokens(tokens: Array, mean: Array, scales: Array) -> Array:
    """This is compiled apart, so that the gradient's scratch buffer stays under 32 MiB. glibc maps
    a larger one anew for every call, whose page faults add a third to the time."""
    return (tokens.astype(np.float32) - mean) * scales


@jax.jit
def _apply_gradients(
    state: _State, gradients: list[Parameters], rate: Array, average_weight: Array
) -> _State:
    mean = jax.tree.map(lambda *arrays: sum(arrays) / len(arrays), *gradients)
    updates, optimiser_state = _create_optimiser(rate).update(
        mean, state.optimiser_state, state.parameters
    )
    parameters = optax.apply_updates(state.parameters, updates)
    averages = optax.incremental_update(parameters, state.averages, average_weight)
    return _State(parameters, averages, optimiser_state)
