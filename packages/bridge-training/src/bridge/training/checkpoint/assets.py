"""A run's `assets/`: what an export needs beside weights, and the checksums of those files."""

import shutil

from bridge.checksums import DamageError, Listing, listing_of
from bridge.errors import CheckpointError
from bridge.training.checkpoint.folder import RunFolder, flush_to_disk, new_folder, write_atomically
from bridge.training.console import say
from bridge.training.task import Task


def write_assets(task: Task, folder: RunFolder) -> None:
    """Writes the task's assets and their checksums. `assets/` appears only once it is complete."""
    scratch = folder.assets.with_name(".unfinished-assets")
    shutil.rmtree(scratch, ignore_errors=True)
    with new_folder(scratch):
        task.save_assets(scratch)
    files = [path for path in scratch.rglob("*") if path.is_file()]
    for path in files:
        flush_to_disk(path)
    write_atomically(folder.asset_checksums, listing_of(scratch, files))
    shutil.rmtree(folder.assets, ignore_errors=True)
    scratch.rename(folder.assets)


def _damage(folder: RunFolder) -> str | None:
    if not folder.assets.is_dir():
        return "the folder is missing"
    if not folder.asset_checksums.exists():  # a run from before there were checksums
        return None
    try:
        Listing(folder.asset_checksums, folder.assets).verify_all()
    except DamageError as error:
        return str(error)
    return None


def mend_assets(task: Task, folder: RunFolder) -> None:
    """Writes the assets again if they are damaged or outdated."""
    damage = _damage(folder)
    if damage:
        say(f"Note: {folder.assets} was damaged ({damage}), so it is written again")
        write_assets(task, folder)
    elif not folder.asset_checksums.exists() and (folder.assets / "generation_config.json").exists():
        write_assets(task, folder)  # version 0.1.0 chose the wrong stop tokens for some templates


def verify_assets(folder: RunFolder) -> None:
    """Refuses assets that are missing or differ from their checksums."""
    damage = _damage(folder)
    if damage:
        raise CheckpointError(
            f"{folder.assets} is damaged ({damage}). Run the training command again, which writes it anew."
        )
