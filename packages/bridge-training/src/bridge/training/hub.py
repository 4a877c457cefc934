"""`bridge export --push`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from huggingface_hub import CommitOperationAdd, HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from bridge.errors import ConfigError
from bridge.settings import user_path

_BASE_KEY = "base_model_name_or_path"


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub's client and its HTTP library have no common base for their errors
        raise ConfigError(f"--push: {failure}. {' '.join(str(error).split())[:400]}") from None


def check_upload(name: str) -> None:
    """Finds the mistakes that need no network, before the export is written."""
    with _explained(f"{name} cannot name a repository"):
        validate_repo_id(name)
    if get_token() is None:
        raise ConfigError("--push needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")


def _published(path: Path) -> Path | bytes:
    """What to upload for a file. An adapter's config loses the local folder from the name of its base model."""
    if path.name != "adapter_config.json":
        return path
    config = json.loads(path.read_bytes())
    base = PurePath(config.get(_BASE_KEY) or "")
    if not base.is_absolute():
        return path
    return json.dumps(config | {_BASE_KEY: base.name}, indent=2).encode()


def upload(folder: str | Path, name: str, *, public: bool = False) -> str:
    """Uploads a folder to the Hub, and returns the address. A repository that exists keeps its visibility."""
    api = HfApi()
    root = user_path(folder)
    with _explained(f"the upload failed. The export is whole, and `hf upload` can send {folder} later"):
        paths = sorted(path for path in root.rglob("*") if path.is_file())
        files = [CommitOperationAdd(path.relative_to(root).as_posix(), _published(path)) for path in paths]
        repository = api.create_repo(name, private=not public, exist_ok=True)
        api.create_commit(repository.repo_id, files, commit_message="Upload with Bridge")
    return str(repository)
