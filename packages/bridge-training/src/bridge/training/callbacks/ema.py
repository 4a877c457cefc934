"""An exponential moving average of the trained weights.

Each rank averages in fp32 the weights that its optimizer holds, so the average is sharded, saved and
resharded like Adam's moments and needs no communication.
"""

from bridge.training.callbacks import Callback
from bridge.training.config import EmaConfig
from bridge.training.state import GlobalState


def ema_decay(config: EmaConfig, step: int) -> float:
    assert config.decay is not None
    return min(config.decay, step / (step + 9)) if config.warmup else config.decay


class Ema(Callback):
    def on_step_end(self, state: GlobalState) -> None:
        state.optimizer.update_average(ema_decay(state.cfg.ema, state.step))
