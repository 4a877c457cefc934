import pytest
import torch

from bridge.errors import NonFiniteError
from bridge.inspect.report import write_report
from bridge.nn import loss
from bridge.training.callbacks import Callback
from harness.inspection import inspected


class AtStart(Callback):
    def __init__(self, change):
        self.change = change

    def on_train_start(self, state):
        self.change(state.model[0].module.decoder.layers[3].mlp.linear_fc2.weight)


def test_a_frozen_weight_is_blamed_rather_than_its_adapter_and_the_step_is_reported(configure, run):
    config = configure(inspected() | {"lora.rank": 2})
    with pytest.raises(NonFiniteError, match=r"in decoder.layers.3.mlp.linear_fc2, in the forward.*not finite: weight"):
        run(config, callbacks=[AtStart(lambda weight: weight.data[0].fill_(torch.nan))])
    assert "<code>layers.4.mlp.linear_fc2</code><td>it began here" in write_report(config.output).read_text()


def test_a_gradient_that_goes_wrong_in_the_loss(configure, run, monkeypatch):
    sound_loss = loss.summed_loss
    monkeypatch.setattr(loss, "summed_loss", lambda hidden, *rest: sound_loss(hidden + (hidden * 0).sqrt(), *rest))
    with pytest.raises(NonFiniteError, match="in the output layer or the loss, in the backward pass"):
        run(configure())


def test_a_finite_gradient_whose_norm_overflows(configure, run):
    with pytest.raises(NonFiniteError, match=r"largest gradient.*layers.3.mlp.linear_fc2 on rank 0.*line 1"):
        run(configure(), callbacks=[AtStart(lambda weight: weight.register_hook(lambda grad: grad * 1e25))])


def test_a_gradient_that_goes_wrong_in_one_weight_alone(configure, run):
    with pytest.raises(NonFiniteError, match=r"in decoder.layers.3.mlp.linear_fc2, in the backward pass"):
        run(configure(), callbacks=[AtStart(lambda weight: weight.register_hook(lambda grad: grad * torch.nan))])
