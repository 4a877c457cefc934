"""Every check, in the environment that nox itself runs in: `uv run nox`.

One environment serves all but `oldest` and `installs`, so the packages are tested together on one Megatron runtime,
and a host without a network can run them as they are.
"""

import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent.resolve()
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
# Toy models gain nothing from a second thread, so a second core runs other tests.
SIDE_BY_SIDE = ("--numprocesses=2", "--dist=worksteal")
OLDEST = ("torch==2.11.*", "transformers==5.17.*")

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "docs", "types", "tests"]


def python(session: nox.Session, *arguments: str, **environment: str) -> None:
    session.run(sys.executable, "-m", *arguments, env=environment)


def tool(session: nox.Session, module: str, *arguments: str, **environment: str) -> None:
    path = os.pathsep.join(filter(None, [str(ROOT / "tools"), os.environ.get("PYTHONPATH")]))
    python(session, module, *arguments, PYTHONPATH=path, **environment)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, formatting, which package may import which, and the workflows."""
    python(session, "ruff", "check", ".")
    python(session, "ruff", "format", "--check", ".")
    session.run(str(Path(sys.executable).with_name("lint-imports")))
    workflows = map(str, ROOT.glob(".github/workflows/*.yml"))
    python(session, "check_jsonschema", "--builtin-schema=vendor.github-workflows", *workflows)


@nox.session
def docs(session: nox.Session) -> None:
    """Builds the manual into build/site, and fails on a broken link or anchor. `-- --serve` then serves it."""
    tool(session, "reference.site", *session.posargs)


@nox.session
def types(session: nox.Session) -> None:
    """mypy on every package's source."""
    sources = [f"packages/{package}/src" for package in PACKAGES]
    python(session, "mypy", "--num-workers=2", *sources, MYPYPATH=os.pathsep.join(sources))


@nox.session
def tests(session: nox.Session) -> None:
    """Every test that is not marked slow, or those of the paths given."""
    python(session, "pytest", *SIDE_BY_SIDE, *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The tests marked slow, such as the rest of the matrix of models and layouts."""
    python(session, "pytest", *SIDE_BY_SIDE, "-m", "slow", *session.posargs)


@nox.session
def integration(session: nox.Session) -> None:
    """The part of `tests` that checks the equalities, on real CPU ranks."""
    python(session, "pytest", *SIDE_BY_SIDE, "tests-integration", *session.posargs)


@nox.session
def gpu_integration(session: nox.Session) -> None:
    """The same on CUDA, slow tests included, with models made on the spot."""
    options = ("--device=cuda", "-m", "slow or not slow")
    python(session, "pytest", "tests-integration", *options, *session.posargs, HF_HUB_OFFLINE="1")


@nox.session(venv_backend="uv")
def oldest(session: nox.Session) -> None:
    """`tests`, on the oldest torch and transformers that are supported."""
    session.install("--group=dev", *(f"--editable=packages/{package}" for package in PACKAGES), *OLDEST)
    session.run("pytest", *SIDE_BY_SIDE, *session.posargs)


@nox.session
def installs(session: nox.Session) -> None:
    """Builds every package, and runs each alone in an empty environment, from its wheel and by git URL."""
    tool(session, "release.installs", *session.posargs)


@nox.session
def upgrades(session: nox.Session) -> None:
    """Trains every tiny recipe with version 0.1.0's code, then resumes and exports those runs with today's."""
    tool(session, "release.upgrades", *session.posargs, OMP_NUM_THREADS="1")


@nox.session
def kills(session: nox.Session) -> None:
    """Kills the tiny recipes, hangs up on them and fails their writes. Each must give an unbroken run's losses."""
    tool(session, "release.kills", *session.posargs, OMP_NUM_THREADS="1")


@nox.session
def damage(session: nox.Session) -> None:
    """Damages checkpoints, indexes, shards and assets. Each time gives the clean result or one message."""
    tool(session, "release.damage", *session.posargs, OMP_NUM_THREADS="1")


@nox.session
def models(session: nox.Session) -> None:
    """Trains a toy of every causal model type in transformers, or of the types given, against a plain loop."""
    tool(session, "release.model_types", *session.posargs, OMP_NUM_THREADS="1")


@nox.session
def bump(session: nox.Session) -> None:
    """`nox -s bump -- PACKAGE VERSION`: sets one package's version and builds it."""
    tool(session, "release.bump", *session.posargs)


@nox.session
def reference(session: nox.Session) -> None:
    """Writes the page of config keys, and records additions to the public API."""
    tool(session, "reference.configuration")
    tool(session, "reference.public_api")


@nox.session
def bench(session: nox.Session) -> None:
    """`nox -s bench -- [NAME] [options]`, for a module of tools/benchmarks. The default is sft, against TRL."""
    is_named = bool(session.posargs) and not session.posargs[0].startswith("-")
    name, *options = session.posargs if is_named else ["sft", *session.posargs]
    tool(session, f"benchmarks.{name}", *options)
