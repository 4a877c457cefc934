"""Real processes that start at once: each is forked from a server that has imported the libraries and Bridge.

What a library reads on import, such as HF_HUB_OFFLINE or the number of threads (one), is settled by the server, and
the libraries are already silenced. A test of such things, or of starting up, needs `subprocess`.
"""

import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping, Sequence
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import IO, Any, NoReturn, Self
from unittest.mock import patch

import torch

BRIDGE = ("-m", "bridge.training.cli")
_TOOLS = Path(__file__).parents[1]

type Output = IO[Any] | int | None


@functools.cache
def process_context() -> Any:
    """The `multiprocessing` context for new processes. CUDA does not survive a fork, so with a GPU they start anew."""
    if torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.preloaded"])
    path = os.pathsep.join([str(_TOOLS), *sys.path])  # the server does not inherit sys.path
    with patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def replace_environment(environment: Mapping[str, str]) -> None:
    variables = dict(environment)  # it may be os.environ itself
    os.environ.clear()
    os.environ.update(variables)


class Forked:
    """`subprocess.Popen([sys.executable, *arguments], start_new_session=True, text=True)`, without the imports.

    `arguments` start with `-m MODULE`, `-c CODE` or a script. The Python processes that it starts in turn, such as
    the ranks of `--nproc` or torchrun, are forked from it. Leaving a `with` block kills it.
    """

    def __init__(
        self,
        arguments: Sequence[object],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        stdout: Output = None,
        stderr: Output = None,
    ) -> None:
        self.args = [str(argument) for argument in arguments]
        self.stdout, out = _open_output(stdout, inherited=1)
        if stderr == subprocess.STDOUT:
            self.stderr, err = _open_output(out, inherited=2)
        else:
            self.stderr, err = _open_output(stderr, inherited=2)
        environment = dict(os.environ if env is None else env)
        settings = self.args, environment, Path(cwd or ".").absolute(), _Descriptor(out), _Descriptor(err)
        self._process = process_context().Process(target=_run_command, args=settings)
        try:
            self._process.start()
        finally:
            os.close(out)
            os.close(err)
        self.pid: int = self._process.pid

    @property
    def returncode(self) -> int | None:
        """Negative if a signal killed it."""
        return self._process.exitcode

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self._process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.wait()
        for pipe in filter(None, (self.stdout, self.stderr)):
            pipe.close()


def run_forked(
    arguments: Sequence[object],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    timeout: float = 240,
) -> subprocess.CompletedProcess[str]:
    """Runs a `Forked` to its end, and returns its exit status and what it printed."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        with Forked(arguments, env=env, cwd=cwd, stdout=out, stderr=err) as process:
            status = process.wait(timeout)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(process.args, status, out.read(), err.read())


def _open_output(output: Output, inherited: int) -> tuple[IO[str] | None, int]:
    """Our end, if it is a pipe, and a new descriptor for the process to write to."""
    if output == subprocess.PIPE:
        reading, writing = os.pipe()
        return os.fdopen(reading), writing
    if output == subprocess.DEVNULL:
        return None, os.open(os.devnull, os.O_WRONLY)
    if output is None:
        return None, os.dup(inherited)
    return None, os.dup(output if isinstance(output, int) else output.fileno())


class _Descriptor:
    """An open file on its way to a new process, where `.detach()` gives its number."""

    def __init__(self, number: int) -> None:
        self._number = number

    def __reduce__(self) -> Any:
        return _identity, (DupFd(self._number),)


def _identity[T](value: T) -> T:
    return value


def _run_command(arguments: list[str], environment: dict[str, str], cwd: Path, *outputs: Any) -> NoReturn:
    os.setsid()
    os.chdir(cwd)
    for standard, output in enumerate(outputs, start=1):
        number = output.detach()
        os.dup2(number, standard)
        os.close(number)
    if not torch.cuda.is_available():
        _fork_python_children()
    _act_as_python(arguments, environment)


def _fork_python_children() -> None:
    """Has `Popen` run a Python command in the child that it forks, in place of loading a new interpreter there."""
    start = subprocess.Popen.__init__

    def start_forked(self: Any, args: Any, *more: Any, **options: Any) -> None:
        is_python = not isinstance(args, str) and args[0] == sys.executable
        if is_python and not options.get("pass_fds"):
            arguments = [str(argument) for argument in args[1:]]
            options["preexec_fn"] = functools.partial(_skip_exec, arguments, options.get("env") or os.environ)
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_forked  # on the class itself, which torchrun has already imported by name


def _skip_exec(arguments: list[str], environment: Mapping[str, str]) -> NoReturn:
    gc.freeze()  # the parent's files must not be collected here, where their numbers are given out again
    gc.enable()
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # as exec would; this is also how Popen learns that we have started
    _act_as_python(arguments, environment)


def _act_as_python(arguments: list[str], environment: Mapping[str, str]) -> NoReturn:
    replace_environment(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # Popen has restored their defaults
        signal.signal(ignored_by_python, signal.SIG_IGN)
    # The server's streams remember what they wrote to, such as a file that can seek where there is now a pipe.
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    status = 1
    try:
        _interpret(arguments)
        status = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            status = request.code or 0
        else:
            print(request.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(status)


def _interpret(arguments: list[str]) -> None:
    match arguments:
        case ["-u", *rest]:
            _interpret(rest)
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.modules.pop(module, None)  # runpy warns of a module that is already imported
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
