import pytest

from bridge.builders.configs import ModelParams, TrainingConfig
from bridge.builders.registry import REGISTRY
from harness.builders import write_config, write_data


@pytest.fixture(autouse=True)
def empty_registry():
    yield
    REGISTRY.clear()


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="session")
def tokenizer(toy_model):
    from bridge.builders import build_tokenizer

    return build_tokenizer(ModelParams(toy_model()))


@pytest.fixture
def oumi_file(tmp_path, toy_model, rows):
    def path(changes=None, model="llama", data="chats", folder=""):
        return write_config(tmp_path / folder, toy_model(model), rows / f"{data}.jsonl", changes)

    return path


@pytest.fixture
def oumi(oumi_file):
    return lambda *args, **kwargs: TrainingConfig.from_yaml(oumi_file(*args, **kwargs))
