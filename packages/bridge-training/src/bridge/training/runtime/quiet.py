"""Hides other libraries' advice, which is not about the user's run. BRIDGE_VERBOSE=1 shows it."""

import logging
import os
import sys
import warnings

_LIBRARIES = (
    "megatron",
    "torch",
    "transformers",
    "huggingface_hub",
    "datasets",
    "diffusers",
    "tensorboard",
    "wandb",
    "fla",
)


def silence_libraries() -> None:
    """Turns off the warnings, logs and progress bars of the libraries that Bridge uses."""
    if os.environ.get("BRIDGE_VERBOSE"):
        return
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)})(\.|$)")
    # Deprecations name their caller, which is Bridge.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"bridge\.")
    for name in ("megatron", "torch.utils.cpp_extension", "torch.utils.flop_counter"):
        logging.getLogger(name).setLevel(logging.ERROR)
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

    import huggingface_hub.utils
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.logging.set_verbosity_error()
    if sys.stderr.isatty() and not os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS"):
        huggingface_hub.utils.enable_progress_bars()  # downloads can be long
