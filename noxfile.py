"""Every check, in the environment that nox itself runs in: `uv run nox`.

One environment serves all sessions, so the packages are tested together on one Megatron runtime,
and a host without a network can run them as they are.
"""

import os
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).parent.resolve()
PACKAGES = sorted(path.parent.name for path in ROOT.glob("packages/*/pyproject.toml"))
BENCHMARKS = ("sft", "data", "memory", "inspection")

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests", "integration"]


def python(session: nox.Session, *arguments: str, **environment: str) -> None:
    session.run(sys.executable, "-m", *arguments, env=environment)


@nox.session
def lint(session: nox.Session) -> None:
    """Style, formatting, and which package may import which."""
    python(session, "ruff", "check", ".")
    python(session, "ruff", "format", "--check", ".")
    session.run(str(Path(sys.executable).with_name("lint-imports")))


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def types(session: nox.Session, package: str) -> None:
    """mypy on one package's source."""
    sources = os.pathsep.join(f"packages/{name}/src" for name in PACKAGES)
    python(session, "mypy", f"packages/{package}/src", MYPYPATH=sources)


@nox.session
@nox.parametrize("package", PACKAGES, ids=PACKAGES)
def tests(session: nox.Session, package: str) -> None:
    """One package's tests."""
    python(session, "pytest", f"packages/{package}/tests", *session.posargs)


@nox.session
def integration(session: nox.Session) -> None:
    """The equalities, on real CPU ranks."""
    python(session, "pytest", "tests-integration", *session.posargs)


@nox.session
def gpu_integration(session: nox.Session) -> None:
    """The same on CUDA, with models made on the spot."""
    python(session, "pytest", "tests-integration", "--device=cuda", *session.posargs, HF_HUB_OFFLINE="1")


@nox.session
def bench(session: nox.Session) -> None:
    """`nox -s bench -- [sft|data|memory|inspection] [options]`. The default is sft, against TRL."""
    is_named = bool(session.posargs) and session.posargs[0] in BENCHMARKS
    name, *options = session.posargs if is_named else ["sft", *session.posargs]
    path = os.pathsep.join(filter(None, [str(ROOT / "tools"), os.environ.get("PYTHONPATH")]))
    python(session, f"benchmarks.{name}", *options, PYTHONPATH=path)
