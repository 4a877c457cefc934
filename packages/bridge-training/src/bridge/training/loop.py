"""The training loop. It knows no model, and leaves logging, validation and saving to callbacks."""

import hashlib
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext

import torch

from bridge.training.callbacks import Callback
from bridge.training.callbacks.validation import is_validated, validate
from bridge.training.loader import BatchLoader
from bridge.training.non_finite import non_finite_error
from bridge.training.passes import reduce_means, run_pass, to_host
from bridge.training.rescue import saving_on_error
from bridge.training.schedule import learning_rate
from bridge.training.state import GlobalState
from bridge.training.task import Batch
from bridge.training.timing import COMMUNICATION, COMPUTE, DATA, OPTIMIZER


def run_loop(state: GlobalState, loader: BatchLoader, callbacks: Sequence[Callback]) -> None:
    """Trains from `state.step` to the last step, or until asked to stop."""
    runtime = state.runtime
    timer = runtime.timer
    with ExitStack() as cleanup:
        loader.look_ahead(state.step + 1, state.total_steps)
        for callback in callbacks:
            cleanup.callback(callback.close, state)
            callback.on_train_start(state)
        if state.step == 0 and state.cfg.train.validate_every:
            validate_baseline(state, callbacks)

        while not state.is_last_step:
            with saving_on_error(state, callbacks):
                for callback in callbacks:
                    callback.on_step_start(state)
                started = time.perf_counter()
                state.paused_seconds = 0.0
                state.samples = []
                timer.reset()
                with timer.phase(DATA):
                    state.batch = loader.take(state.step + 1, state.total_steps)
                    runtime.check_peers()  # no rank enters the model unless all do
            state.metrics = train_step(state, state.batch, callbacks)
            state.step += 1
            state.stopping = runtime.any(state.stop_requested)
            runtime.synchronize()
            state.metrics["seconds"] = time.perf_counter() - started - state.paused_seconds
            state.metrics |= {f"{phase}_seconds": seconds for phase, seconds in timer.seconds().items()}
            with saving_on_error(state, callbacks):
                for callback in callbacks:
                    if is_validated(state):
                        callback.on_validation(state)
                    callback.on_step_end(state)

        state.model[0].wait_for_weights()
        for callback in callbacks:
            callback.on_train_end(state)


def validate_baseline(state: GlobalState, callbacks: Sequence[Callback]) -> None:
    """Validates the starting weights, as step 0."""
    state.metrics = {"step": 0}
    validate(state)
    if is_validated(state):
        for callback in callbacks:
            callback.on_validation(state)


def compute_gradients(state: GlobalState, batch: Batch) -> None:
    """The forward and backward passes of a step. Calling it again repeats the same step, random draws included."""
    seed_generators(state.cfg.train.seed, state.step + 1, state.runtime.rank)
    with state.runtime.timer.phase(OPTIMIZER):
        state.optimizer.zero_grad()
    with state.runtime.timer.phase(COMPUTE):
        run_pass(state, batch, training=True)


def train_step(state: GlobalState, batch: Batch, callbacks: Sequence[Callback]) -> dict[str, float]:
    """One optimizer step on a batch. Returns its metrics."""
    step = state.step + 1
    timer = state.runtime.timer
    # The weights are sound until the update, but a rank that fails here leaves the others inside a collective.
    with saving_on_error(state, callbacks) if state.runtime.size == 1 else nullcontext():
        compute_gradients(state, batch)
        with timer.phase(COMMUNICATION):  # also where a rank waits for slower ones
            on_device = reduce_means(state)
        with timer.phase(OPTIMIZER):
            on_device["grad_norm"] = state.optimizer.grad_norm()
            means = to_host(on_device)  # the host's only wait before the update
        grad_norm = means.pop("grad_norm")
        for callback in callbacks:
            callback.before_update(state)
    if not (math.isfinite(means["loss"]) and math.isfinite(grad_norm)):
        raise non_finite_error(state, callbacks, means["loss"], grad_norm)
    lr = learning_rate(state.cfg.optimizer, step, state.total_steps)
    with timer.phase(OPTIMIZER):
        state.optimizer.update(lr, grad_norm)
    counts = {"tokens": batch.tokens, "label_tokens": batch.label_tokens}
    return {"step": step, **means, "grad_norm": grad_norm, "lr": lr, **counts}


def seed_generators(seed: int, step: int, rank: int) -> None:
    """A step's random draws follow from its number, so a checkpoint needs no generator state to repeat them."""
    digest = hashlib.sha256(f"{seed}/{step}/{rank}".encode()).digest()
    torch.manual_seed(int.from_bytes(digest[:7]))
