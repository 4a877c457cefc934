"""Against the official implementation's outputs. `BAGEL_MODEL_CASE` names another case folder."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch

from bridge.diffusion.flow import noised, shifted
from bridge.models.bagel.config import LossConfig
from bridge.models.bagel.data.report import Counts
from bridge.models.bagel.reference import PlainBagel
from bridge.models.bagel.steps import total_loss
from bridge.models.bagel.weights import parameter_shapes, position_table
from harness.bagel import GOLDEN, model_case, run_case

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def case():
    return model_case(Path(os.environ.get("BAGEL_MODEL_CASE") or GOLDEN / "bagel-model"))


def test_the_model_gives_the_official_losses(case):
    outputs = run_case(case)
    for name in case.expected.keys() & {"ce", "mse"}:
        assert_close(outputs[name], case.expected[name])

    ce, mse, weights = outputs["ce"], outputs["mse"], case.batch.get("ce_loss_weights", torch.zeros(0))
    totals = Counts(labels=len(ce), label_weight=float(weights.sum()), noised_slots=len(mse))
    sums = {
        "ce": (ce.sum(), LossConfig(mse_weight=0)),
        "ce_reweighted": ((ce * weights).sum(), LossConfig(mse_weight=0, ce_reweighting=True)),
        "mse": (ce.sum(), LossConfig(ce_weight=0)),
    }
    for name, (ce_sum, settings) in sums.items():
        assert_close(float(total_loss(ce_sum, mse.mean(1).sum(), totals, settings)), case.losses.get(name) or 0.0)


def test_names_shapes_and_fixed_tables_are_the_official_ones(case):
    tables = {name: position_table(side, case.shape.decoder.hidden_size) for name, side in case.shape.tables.items()}
    assert parameter_shapes(case.shape) | {name: tuple(t.shape) for name, t in tables.items()} == case.weights.shapes
    for name, table in tables.items():
        assert_close(table, case.weights.tensor(name), rtol=0, atol=1e-7)


def test_so_does_the_reference_that_verify_compares_with(case):
    reference, noise = PlainBagel(case.shape, case.weights.tensor), case.batch["noise"]
    levels = shifted(case.batch.get("packed_timesteps", torch.zeros(0)).sigmoid(), case.shift)[:, None]
    outputs = dict(zip(("ce", "mse"), reference.losses(case.batch, case.clean, noise, case.shift), strict=True))
    outputs["last_hidden_state"] = reference.hidden_states(case.batch, noised(case.clean, noise, levels), levels)
    for name in case.expected.keys() & outputs.keys():
        assert_close(outputs[name], case.expected[name])
