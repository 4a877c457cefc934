"""Samples from the weights being trained, for the run folder, TensorBoard and W&B."""

import shutil
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from bridge.diffusion.adapters import export_lora
from bridge.diffusion.data.examples import Clip, NoisedExample
from bridge.diffusion.models.spec import DenoiserSpec
from bridge.diffusion.pictures import write_sample
from bridge.diffusion.sampling import EncodedPrompt, Predict, in_diffusers
from bridge.training.callbacks import Callback
from bridge.training.callbacks.logger import Outage
from bridge.training.checkpoint.folder import new_folder
from bridge.training.state import GlobalState


def log_picture(state: GlobalState, name: str, path: Path, prompt: str) -> None:
    """Logs a PNG or a GIF to TensorBoard and W&B. TensorBoard plays a GIF among its images."""
    if state.tensorboard_logger is not None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        image = Summary.Image(encoded_image_string=path.read_bytes())
        summary = Summary(value=[{"tag": name, "image": image}])
        state.tensorboard_logger.file_writer.add_summary(summary, state.step)
    if state.wandb_logger is not None:
        import wandb

        kind = partial(wandb.Video, format="gif") if path.suffix == ".gif" else wandb.Image
        with Outage("W&B").tolerated():
            state.wandb_logger.log({"step": state.step, name: kind(str(path), caption=prompt)})


class Previews(Callback):
    """Draws a sample of each prompt before the first step, every so many steps, and at the end.

    Every preview of a prompt starts from the same noise, so only the model changes between them. A LoRA run also
    keeps the adapter that drew each, so that the best-looking step can be used as it is.
    """

    def __init__(self, spec: DenoiserSpec, prompts: list[EncodedPrompt], every: int | None) -> None:
        self._spec = spec
        self._prompts = prompts
        self._every = every
        self._drawn_step: int | None = None
        self._outage = Outage("previews/")

    def on_step_start(self, state: GlobalState) -> None:
        if state.step == 0:  # not at the start of training, when the loggers are yet to open
            self._draw(state)

    def on_step_end(self, state: GlobalState) -> None:
        is_due = state.step == state.total_steps or (self._every and state.step % self._every == 0)
        if is_due and not state.stopping:
            self._draw(state)

    def on_train_end(self, state: GlobalState) -> None:
        # Patience is found to have run out only after this callback's `on_step_end`.
        if state.is_out_of_patience and self._drawn_step != state.step:
            self._draw(state)

    def _draw(self, state: GlobalState) -> None:
        self._drawn_step = state.step
        runtime = state.runtime
        source = self._spec.source
        state.model[0].eval()
        predict = partial(self._predict, state, in_diffusers(source, source.dtype))
        for number, prompt in enumerate(self._prompts, 1):
            if runtime.any(state.stop_requested):  # after a signal, saving comes first
                break
            # The first replica's sample is the one kept. The others wait below, unless it needs their shards.
            is_sampling = runtime.groups.dp.rank() == 0 or state.cfg.parallel.shard
            latents = prompt.denoise(predict, seed=0) if is_sampling else None
            with runtime.together():
                if runtime.is_main and latents is not None:
                    self._publish(state, number, prompt, latents)
        del predict
        torch.cuda.empty_cache()  # the decoder's blocks fit nothing that training allocates
        if state.step:
            self._keep_adapter(state)

    def _predict(self, state: GlobalState, stored: Predict, clip: Clip, timestep: Tensor, guidance: float) -> Tensor:
        """The velocity from the model being trained.

        `stored` runs an expert that this run does not train. Only the rank whose sample is kept loads that expert.
        """
        runtime = state.runtime
        is_trained = any(expert.takes(float(timestep)) for expert in self._spec.source.trained_experts)
        if not is_trained:
            return stored(clip, timestep, guidance) if runtime.is_main else torch.zeros_like(clip.latents)
        family = self._spec.family
        latents = clip.latents.cpu()
        example = NoisedExample(replace(clip, latents=latents), timestep.cpu(), latents)
        batch = self._spec.micro_batch([example], guidance, runtime).to(runtime.device)
        own_tokens = state.model[0].module(batch)
        tokens = tensor_parallel.gather_from_sequence_parallel_region(own_tokens, group=runtime.groups.cp)
        unpadded = tokens[: family.tokens(latents.shape)]
        return family.from_tokens(unpadded.float(), family.grid(latents.shape))

    def _publish(self, state: GlobalState, number: int, prompt: EncodedPrompt, latents: Tensor) -> None:
        frames = prompt.sampler.frames(latents)
        suffix = "gif" if len(frames) > 1 else "png"
        path = state.folder.path / "previews" / f"step-{state.step}-{number}.{suffix}"
        with self._outage.tolerated():
            write_sample(frames, path, prompt.sampler.options.fps or 1)
            log_picture(state, f"preview/{number}", path, prompt.text)

    def _keep_adapter(self, state: GlobalState) -> None:
        plan = self._spec.adapters
        if plan is None or plan.train_whole:
            return
        tensors = _trained_tensors(state)
        if not state.runtime.is_main:
            return
        folder = state.folder.path / "adapters" / f"step-{state.step}"
        scratch = folder.with_name(".partial")
        with self._outage.tolerated():
            folder.parent.mkdir(exist_ok=True)
            shutil.rmtree(scratch, ignore_errors=True)
            with new_folder(scratch):
                export_lora(tensors, plan, self._spec.source, scratch)
            shutil.rmtree(folder, ignore_errors=True)  # a resumed run may come to this step again
            scratch.rename(folder)


def _trained_tensors(state: GlobalState) -> dict[str, Tensor]:
    """Gathers the trained tensors, whole and in fp32, from the shares that the ranks' optimizers hold."""
    # As arrays, since megatron-core stops a pickled tensor from loading.
    own = [(held.piece, held.weight.float().cpu().numpy()) for held in state.optimizer.state_pieces()]
    tensors: dict[str, Tensor] = {}
    for piece, values in chain(*state.runtime.gather(own)):
        tensor = tensors.setdefault(piece.name, torch.empty(piece.full_shape))
        tensor[piece.box] = torch.from_numpy(values)
    return tensors
