"""Samples from the weights being trained, for the run folder, TensorBoard and W&B."""

from functools import partial
from pathlib import Path

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from bridge.diffusion.data.examples import Caption, Clip, Example
from bridge.diffusion.data.packing import as_sample, pack_samples, padding_multiple
from bridge.diffusion.models.pack import Pack
from bridge.diffusion.pictures import write_sample
from bridge.diffusion.sampling import Sampler
from bridge.training.callbacks import Callback
from bridge.training.callbacks.logger import Outage
from bridge.training.state import GlobalState


def log_picture(state: GlobalState, name: str, path: Path, prompt: str) -> None:
    """Takes a PNG or a GIF. TensorBoard plays a GIF among its images."""
    if state.tensorboard_logger is not None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        image = Summary.Image(encoded_image_string=path.read_bytes())
        state.tensorboard_logger.file_writer.add_summary(Summary(value=[{"tag": name, "image": image}]), state.step)
    if state.wandb_logger is not None:
        import wandb

        kind = partial(wandb.Video, format="gif") if path.suffix == ".gif" else wandb.Image
        with Outage("W&B").tolerated():
            state.wandb_logger.log({"step": state.step, name: kind(str(path), caption=prompt)})


class Previews(Callback):
    """Every preview of a prompt starts from the same noise, so only the model changes between them."""

    def __init__(self, sampler: Sampler, prompts: list[str], captions: dict[str, Caption], every: int | None) -> None:
        self._sampler, self._negative, self._every = sampler, captions[sampler.negative_prompt], every
        self._prompts = [(prompt, captions[prompt]) for prompt in prompts]
        self._outage = Outage("previews/")

    def _predict(
        self, state: GlobalState, latents: Tensor, timestep: Tensor, caption: Caption, guidance: float
    ) -> Tensor:
        source, groups, latents = self._sampler.source, state.runtime.groups, latents.cpu()
        example, family = Example(Clip(latents, caption), timestep.cpu(), latents), source.family
        sample = as_sample(example, family, source.text_length, padding_multiple(groups.tp.size(), groups.cp.size()))
        pack = Pack.of(pack_samples([sample]), guidance, groups.cp.rank(), groups.cp.size()).to(state.runtime.device)
        tokens = tensor_parallel.gather_from_sequence_parallel_region(state.model[0].module(pack), group=groups.cp)
        return family.from_tokens(tokens[: family.tokens(latents.shape)].float(), family.grid(latents.shape))

    def on_step_end(self, state: GlobalState) -> None:
        if state.stopping or not (state.step == state.total_steps or (self._every and state.step % self._every == 0)):
            return
        state.model[0].eval()
        for number, (prompt, caption) in enumerate(self._prompts, 1):
            state.stopping = state.runtime.any(state.stop_requested)  # after a signal, saving comes first
            if state.stopping:
                break
            # Only the first replica samples. The others wait for it below.
            is_sampling = state.runtime.groups.dp.rank() == 0
            predict = partial(self._predict, state)
            latents = self._sampler.denoise(predict, caption, self._negative, seed=0) if is_sampling else None
            with state.runtime.together():
                if state.runtime.is_main and latents is not None:
                    self._publish(state, number, prompt, self._sampler.frames(latents))
        torch.cuda.empty_cache()  # the decoder's blocks fit nothing that training allocates

    def _publish(self, state: GlobalState, number: int, prompt: str, frames: Tensor) -> None:
        path = state.folder.path / "previews" / f"step-{state.step}-{number}.{'gif' if len(frames) > 1 else 'png'}"
        with self._outage.tolerated():
            write_sample(frames, path, self._sampler.options.fps or 1)
            log_picture(state, f"preview/{number}", path, prompt)
