"""Tone-maps HDR video, as phones record it, to the 8-bit colours that models were trained on.

The curves are those of ITU-R BT.2100. Its white of 203 cd/m² comes out nearly white, and highlights are rolled off.
"""

import numpy as np
from numpy.typing import NDArray

PQ = 16
HLG = 18
"""FFmpeg's numbers for the two transfer functions."""

type Pixels = NDArray[np.float32]

_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_KNEE = 0.75
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def _pq_nits(signal: Pixels) -> Pixels:
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return np.asarray(10_000 * ratio ** (1 / 0.1593017578125), np.float32)


def _hlg_nits(signal: Pixels) -> Pixels:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return _HLG_PEAK_NITS * scene * (scene @ _LUMINANCE)[..., None] ** 0.2


def tone_mapped(pixels: NDArray[np.uint16], transfer: int) -> NDArray[np.uint8]:
    """Converts 16-bit [height, width, RGB] with the `PQ` or `HLG` transfer function to 8-bit BT.709."""
    signal = np.divide(pixels, 65535, dtype=np.float32)
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = np.maximum(nits @ _BT2020_TO_BT709.T / _WHITE_NITS, 0)
    # All three channels shrink by the brightest one's factor, which keeps the hue.
    peak = np.maximum(light.max(-1, keepdims=True), _KNEE)
    excess = (peak - _KNEE) / (1 - _KNEE)
    rolled_off = _KNEE + (1 - _KNEE) * excess / (1 + excess)
    shown = (light * rolled_off / peak) ** (1 / 2.4)
    return np.rint(255 * shown).astype(np.uint8)
