"""Datasets as Energon's users make them, and an S3 server on loopback to keep them in."""

import contextlib
import io
import json
import logging
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from harness.data import write_tar

_KEY = "testing"


def write_shards(folder: Path, shards: Sequence[Sequence[Mapping[str, Any]]]) -> Path:
    """Each sample maps endings to bytes, text or JSON values. Its key is its shard's number and its own: `1-07`."""
    folder.mkdir(parents=True)
    for shard, samples in enumerate(shards):
        members = {}
        for number, sample in enumerate(samples):
            for ending, value in sample.items():
                text = json.dumps(value) if isinstance(value, dict | list) else value
                members[f"{shard}-{number:02}.{ending}"] = text.encode() if isinstance(text, str) else text
        write_tar(folder / f"s{shard}.tar", members)
    return folder


def energon_prepare(folder: Path, *options: str) -> Path:
    """Runs Energon's own command."""
    from megatron.energon.cli.main import main

    arguments = ["prepare", str(folder), "--non-interactive", "--split-ratio", "1,0,0", "--num-workers", "1"]
    with contextlib.redirect_stdout(io.StringIO()):
        main([*arguments, *(options or ("--sample-type", "CrudeWebdataset"))], standalone_mode=False)
    return folder


def write_metadataset(path: Path, **splits: Any) -> Path:
    path.write_text(json.dumps({"__module__": "megatron.energon", "__class__": "MetadatasetV2", "splits": splits}))
    return path


class LocalS3:
    def __init__(self, client: Any, profile: str) -> None:
        self.client = client
        self._profile = profile

    def upload(self, folder: Path) -> str:
        """Into a new bucket. Returns the folder's URL."""
        bucket = uuid.uuid4().hex
        self.client.create_bucket(Bucket=bucket)
        for path in filter(Path.is_file, folder.rglob("*")):
            self.client.put_object(Bucket=bucket, Key=f"data/{path.relative_to(folder)}", Body=path.read_bytes())
        return f"msc://{self._profile}/{bucket}/data"


@contextlib.contextmanager
def local_s3(scratch: Path) -> Iterator[LocalS3]:
    """Every client gets its address and made-up credentials, so none looks for any elsewhere."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "MSC_CONFIG": str(scratch / "msc.json"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, variables):
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        try:
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
            os.environ["AWS_ENDPOINT_URL"] = endpoint  # for s3:// URLs
            profile = f"local-{uuid.uuid4().hex[:8]}"  # the client keeps a profile for the life of its process
            storage = {"type": "s3", "options": {"base_path": "", "endpoint_url": endpoint, "region_name": "us-east-1"}}
            credentials = {"type": "S3Credentials", "options": {"access_key": _KEY, "secret_key": _KEY}}
            settings = {"profiles": {profile: {"storage_provider": storage, "credentials_provider": credentials}}}
            Path(variables["MSC_CONFIG"]).write_text(json.dumps(settings))
            client = boto3.client("s3", endpoint_url=endpoint, aws_access_key_id=_KEY, aws_secret_access_key=_KEY)
            yield LocalS3(client, profile)
        finally:
            server.stop()
