"""`bridge export --push`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id

from bridge.errors import ConfigError
from bridge.settings import user_path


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


def upload(folder: str | Path, name: str, *, public: bool = False) -> str:
    """Returns the repository's address. One that exists keeps its visibility, and gets a new commit."""
    api = HfApi()
    with _explained(f"the upload failed. The export is whole, and `hf upload` can send {folder} later"):
        repository = api.create_repo(name, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=repository.repo_id, folder_path=user_path(folder), commit_message="Upload with Bridge"
        )
    return str(repository)
