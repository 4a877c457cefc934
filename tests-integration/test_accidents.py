"""Ordinary accidents, on real processes: none may cost a step."""

import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bridge.models.language.tiny import write_rows
from bridge.training.overrides import override
from bridge.training.recipes import load_config
from harness.accidents import Training, slurm_tasks, steps_logged
from harness.damage import flip_bit_at
from harness.diffusion import tiny_config
from harness.forks import run_forked
from harness.marks import slow
from harness.runs import column, read_metrics
from release import kills

ENDLESS = {"train.steps": 100_000, "checkpoint.every": None, "optimizer.schedule": "constant"}
OFFLINE = "import huggingface_hub.constants; huggingface_hub.constants.HF_HUB_OFFLINE = True; "
UNDER_NOHUP = """
import signal
from bridge.training.cli import main
signal.signal(signal.SIGHUP, signal.SIG_IGN)
main()
"""
# A user's script, whose callback does ACTION in HOOK once step 2 is done.
WITH_CALLBACK = """
import torch
from bridge.training import cli, setup
from bridge.training.callbacks import Callback
class Theirs(Callback):
    def HOOK(self, state):
        if state.step == 2 and RANKS:
            ACTION
run_task = setup.run_task
setup.run_task = lambda task, folder, callbacks: run_task(task, folder, [Theirs()])
cli.main()
"""


def with_callback(action, hook="on_step_end", ranks="last"):
    condition = {"last": "state.runtime.rank == state.runtime.size - 1", "all": "True"}[ranks]
    return "-c", WITH_CALLBACK.replace("ACTION", action).replace("HOOK", hook).replace("RANKS", condition)


def assert_continues_as_if_unbroken(config, folder, run, ranks=1):
    assert folder.saved_steps()[-1] == steps_logged(folder)
    config = override(config, {"train.steps": steps_logged(folder) + 1})
    assert column(run(config, ranks)) == column(run(override(config, {"output": f"{config.output}-whole"}), ranks))


@pytest.mark.parametrize(
    ("accident", "ranks", "status"),
    [("interrupt_pipeline", 1, 130), ("interrupt_pipeline", 2, 130), ("hang_up", 1, 129), ("hang_up", 2, 129)],
)
def test_losing_the_terminal_saves(configure, run, need_devices, accident, ranks, status):
    need_devices(ranks)
    config = configure(ENDLESS)
    with Training(config, ranks, on_terminal=accident == "hang_up") as training:
        training.wait_for_step(2)
        getattr(training, accident)()
        assert training.finish() == status
    assert_continues_as_if_unbroken(config, training.folder, run, ranks)


def test_a_run_whose_reader_has_gone_finishes(configure):
    with Training(configure(), program=with_callback("print('x' * 100_000)")) as training:
        training.lose_reader()
        assert training.finish() == 0
    assert training.folder.saved_steps() == [3]


def test_under_nohup_a_closed_terminal_stops_nothing(configure):
    with Training(configure(ENDLESS), program=("-c", UNDER_NOHUP)) as training:
        training.wait_for_step(1)
        training.hang_up()
        training.wait_for_step(steps_logged(training.folder) + 5)
        training.send_signal(signal.SIGUSR1)
        assert training.finish() == 128 + signal.SIGUSR1
    assert training.folder.saved_steps() == [steps_logged(training.folder)]


def test_saving_by_the_clock_needs_only_one_ranks_clock(configure, need_devices):
    need_devices(2)
    config = configure({"train.steps": 5, "checkpoint": {"every": None, "every_minutes": 30, "keep": None}})
    an_hour_passes = "import time; now = time.monotonic; time.monotonic = lambda: now() + 3600"
    with slurm_tasks(config, with_callback(an_hour_passes)) as (first, second):
        assert first.finish() == second.finish() == 0
    assert first.folder.saved_steps() == [2, 5]


def test_a_callback_stops_the_run_at_the_step_it_asks(configure, need_devices):
    need_devices(2)
    with slurm_tasks(configure(ENDLESS), with_callback("state.stop_requested = True")) as (first, second):
        assert first.finish() == second.finish() == 0
    assert first.folder.saved_steps() == [2]
    assert "Stopped and saved at step 2" in first.output


@pytest.mark.parametrize("hook", ["on_step_end", "on_step_start"])
def test_a_callback_that_raises_on_one_rank_saves_first(configure, run, need_devices, hook):
    need_devices(2)
    config = configure(ENDLESS | {"ema.decay": 0.5})
    with slurm_tasks(config, with_callback("1 / 0", hook)) as (first, second):
        assert first.finish() == second.finish() == 1
    assert "Saved step 2 before stopping" in first.output
    assert "Rank 0 is stopping. Rank 1 raised ZeroDivisionError" in first.output
    assert "Traceback" in second.output
    assert_continues_as_if_unbroken(config, first.folder, run, 2)


def test_a_rank_that_fails_while_the_others_are_busy_gives_up_on_saving(configure, need_devices):
    need_devices(2)
    impatient = "import datetime; from bridge.training import rescue; rescue.PATIENCE = datetime.timedelta(seconds=1)"
    action = f"{impatient}; 1 / state.runtime.is_main; torch.distributed.barrier()"
    with slurm_tasks(configure(ENDLESS), with_callback(action, ranks="all")) as (first, second):
        assert first.finish() == second.finish() == 1
    assert "Rank 0 is stopping. Rank 1 raised ZeroDivisionError" in first.output
    assert first.folder.saved_steps() == []


def test_one_rank_also_saves_when_a_step_fails(configure, run):
    config = configure(ENDLESS)
    out_of_memory = with_callback("raise torch.OutOfMemoryError", "before_update")
    with Training(config, program=out_of_memory) as alone:
        assert alone.finish() == 2
    assert alone.folder.saved_steps() == [2]
    assert_continues_as_if_unbroken(config, alone.folder, run)


def pictures(folder, count=24):
    """BMP files of one size, whatever they show."""
    for number in range(count):
        Image.new("RGB", (32, 32), (10 * number, 0, 0)).save(folder / f"{number}.bmp")
    return write_rows(folder / "rows.jsonl", [{"image": f"{n}.bmp", "text": f"Red {n}."} for n in range(count)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "ranks", "harm"),
    [("vlm", 2, "renamed"), ("vlm", 1, "replaced"), slow("omni", 1, "replaced"), slow("bagel", 1, "replaced")],
)
def test_an_image_that_changes_stops_the_run_and_costs_no_step(run, need_devices, tmp_path, recipe, ranks, harm):
    need_devices(ranks)
    data = {"data.train": pictures(tmp_path), "data.validation": None, "data.shuffle": False}
    small = {"packing.expected_tokens": 32} if recipe == "bagel" else {}
    settings = {"output": tmp_path / "run", "train.batch_size": 2, "train.preview": [], "optimizer.warmup_share": 0}
    config = load_config(f"{recipe}-tiny", ENDLESS | data | small | settings)
    image = tmp_path / "23.bmp"
    original = image.read_bytes()
    action = {
        "renamed": f"import os; os.rename('{image}', '{image}.old')",
        "replaced": f"import shutil; shutil.copyfile('{tmp_path}/0.bmp', '{image}')",
    }[harm]
    with slurm_tasks(config, with_callback(action), ranks) as trainings:
        assert {training.finish() for training in trainings} == {2}
    output = trainings[0].output
    assert output.count("Error: ") == 1
    assert "23.bmp" in output.partition("Error: ")[2]
    assert "Traceback" not in output
    assert steps_logged(trainings[0].folder) > 2
    image.write_bytes(original)
    assert_continues_as_if_unbroken(config, trainings[0].folder, run, ranks)


def test_latents_that_change_stop_the_run_and_cost_no_step(run, tmp_path):
    config = tiny_config("wan", tmp_path / "run", ENDLESS | {"train.preview": [], "optimizer.warmup_share": 0})
    config = override(config, {"data.train": shutil.copytree(config.data.train, tmp_path / "shards")})
    shard = tmp_path / "shards/train-000000.tar"
    place = shard.read_bytes().index(b'"data_offsets"') + 400  # among the first sample's values
    with Training(config) as training:
        training.wait_for_step(1)
        flip_bit_at(shard, place)
        assert training.finish() == 2
    assert f"{shard} has changed since the run began: sample 1 does not match its checksum" in training.output
    flip_bit_at(shard, place)
    assert_continues_as_if_unbroken(config, training.folder, run)


def test_logs_that_fail_end_nothing_and_catch_up(configure):
    logging = {"tensorboard": True, "trace_steps": [1]}
    with Training(configure(ENDLESS | {"logging": logging, "tensor_inspect.enabled": True})) as training:
        folder = training.folder
        training.wait_until(folder.marker.exists)
        folder.traces.touch()
        training.wait_for_step(2)
        for name in ("tensorboard", "inspect", "checkpoints"):
            (folder.path / name).rename(folder.path / f"{name}-gone")
        training.wait_for_step(steps_logged(folder) + 26)  # the next inspection

        training.send_signal(signal.SIGSTOP)
        kept = folder.metrics.rename(folder.path / "kept")
        folder.metrics.mkdir()
        training.send_signal(signal.SIGCONT)
        training.wait_until(lambda: f"Warning: Cannot log to {folder.metrics}" in training.output)
        training.send_signal(signal.SIGSTOP)
        folder.metrics.rmdir()
        kept.rename(folder.metrics)
        training.send_signal(signal.SIGCONT)

        training.wait_for_step(steps_logged(folder) + 1)
        training.send_signal(signal.SIGTERM)
        assert training.finish() == 143
    (last,) = folder.saved_steps()
    assert column(read_metrics(folder.path), "step") == list(range(1, last + 1))
    assert EventAccumulator(str(folder.tensorboard)).Reload().Scalars("loss")[-1].step == last
    assert (folder.inspection / "statistics.jsonl").stat().st_size
    assert training.output.count("Warning: ") == 2
    assert "Traceback" not in training.output


def test_wandb_failing_ends_nothing(configure):
    fails = "state.wandb_logger.finish()"  # it then refuses every further `log`
    with Training(configure({"logging.wandb_project": "tests"}), program=with_callback(fails)) as training:
        assert training.finish() == 0
    assert training.output.count("Warning: Cannot log to W&B") == 1
    assert training.folder.saved_steps() == [3]


@pytest.mark.slow
def test_a_preview_that_cannot_be_written_ends_nothing(tmp_path):
    shown = {"train.preview": ["a red square"], "train.preview_every": 1, "sample.steps": 1}
    takes_its_place = "previews = state.folder.path / 'previews'; previews.rename(f'{previews}-gone'); previews.touch()"
    with Training(tiny_config("flux", tmp_path / "run", shown), program=with_callback(takes_its_place)) as training:
        assert training.finish() == 0
    assert training.output.count("Warning: Cannot log to previews/") == 1
    assert training.folder.saved_steps() == [3]


def test_metrics_survive_an_editor_and_a_finished_run_says_only_that(configure, run):
    config = configure()
    before = run(config)
    metrics = Path(config.output, "metrics.jsonl")
    first, *rest = metrics.read_text().splitlines()
    metrics.write_text("\r\n".join(["", first, "", *rest]), encoding="utf-8-sig")
    longer = override(config, {"train.steps": 4})
    with Training(longer) as training:
        assert training.finish() == 0
    assert read_metrics(config.output)[:3] == before
    assert column(read_metrics(config.output), "step") == [1, 2, 3, 4]

    with Training(longer) as again:
        assert again.finish() == 0
    assert again.output == f"{config.output} has finished its 4 steps. Raise train.steps to continue it.\n"


def test_resuming_names_the_setting_that_changed_the_rows(configure, run):
    config = configure()
    run(config)
    with Training(override(config, {"train.steps": 4, "data.loss_on": "all"})) as training:
        assert training.finish() == 2
    assert "Error: data.loss_on was assistant and is now all" in training.output


def test_an_export_has_the_modes_that_the_umask_gives(configure, run, tmp_path):
    config = configure()
    run(config)
    umask = "import os; from bridge.training.cli import main; os.umask(0o027); main()"
    assert run_forked(["-c", umask, "export", config.output, tmp_path / "export"]).returncode == 0
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "export").iterdir()} == {0o640}


@pytest.mark.parametrize(
    "command",
    [
        "train sft-tiny model.source=models/mine",
        "train flux-tiny model.source=models/mine",
        "generate models/mine --prompt a",
        slow("train vlm-tiny model.source=models/mine"),
        slow("train omni-tiny model.source=models/mine"),
        slow("train bagel-tiny model.source=models/mine"),
    ],
)
def test_a_missing_model_folder_is_not_blamed_on_the_network(tmp_path, command):
    ended = run_forked(["-c", f"{OFFLINE}from bridge.training.cli import main; main()", *command.split()], cwd=tmp_path)
    assert (ended.returncode, ended.stderr.count("Error: ")) == (2, 1)
    assert f"There is no folder {tmp_path}/models/mine," in ended.stderr


def test_the_builders_name_a_missing_model_folder_too(tmp_path):
    imports = "from bridge.builders import build_model; from bridge.builders.configs import ModelParams; "
    ended = run_forked(["-c", f"{OFFLINE}{imports}build_model(ModelParams(model_name='models/mine'))"], cwd=tmp_path)
    assert f"There is no folder {tmp_path}/models/mine," in ended.stderr


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_the_sweep_of_kills_runs(capsys, need_devices, ranks):
    need_devices(ranks)
    kills.main(["sft-tiny", "--kills", "3", "--ranks", str(ranks)])
    assert "fail_a_write" in capsys.readouterr().out
