"""The virtual environments in the per-user cache, and the libtorch that a user has chosen."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

DEFAULT_VERSION = "2.16.0"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "typetorch"

Run = Callable[..., None]


def say(message: str) -> None:
    """Reports progress. Standard output is kept for the result."""
    print(f"typetorch: {message}", file=sys.stderr, flush=True)


class Venv:
    """A virtual environment in the cache. It counts as installed only once it has its marker."""

    def __init__(self, name: str) -> None:
        self.root = CACHE / name
        self.python = self.root / "bin" / "python"
        self.marker = self.root / ".complete"

    def is_installed(self) -> bool:
        return self.marker.exists() and self.python.exists()

    def site_packages(self) -> Path:
        return next(self.root.glob("lib/python*/site-packages"))

    def create(self, python: str, fill: Callable[[Run], None]) -> None:
        """Builds it from scratch, unless it is installed or another process installs it first."""
        if self.is_installed():
            return
        with self._locked() as run:
            if self.is_installed():
                return
            self.marker.unlink(missing_ok=True)
            try:
                run(python, "-m", "venv", "--clear", self.root)
                fill(run)
            except BaseException:
                shutil.rmtree(self.root, ignore_errors=True)
                raise
            self.marker.touch()

    def add(self, requirements: Path) -> None:
        """Installs a requirements file, once for each content, and never changes torch."""
        marker = self.root / f".requirements-{digest(requirements.read_bytes())}"
        if marker.exists():
            return
        with self._locked() as run:
            if marker.exists():
                return
            say(f"installing {requirements.name} into {self.root}")
            version = output(
                self.python, "import importlib.metadata as m; print(m.version('torch'))"
            )
            run(self.python, "-m", "pip", "install", f"torch=={version}", "-r", requirements)
            marker.touch()

    @contextmanager
    def _locked(self) -> Iterator[Run]:
        """Gives a way to run commands that hold the lock too, in case they outlive this process."""
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(f"{self.root}.lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"waiting for another process that is installing {self.root}")
                fcntl.flock(lock, fcntl.LOCK_EX)

            def run(*command: str | Path) -> None:
                # With PYTHONPATH, pip would take packages from elsewhere as already installed.
                env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
                fds = [lock.fileno()]
                subprocess.run(command, check=True, stdout=sys.stderr, pass_fds=fds, env=env)

            yield run


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def output(python: str | Path, code: str) -> str:
    return subprocess.check_output([python, "-c", code], text=True).strip()


def pytorch(version: str = DEFAULT_VERSION) -> Venv:
    """The venv that holds PyTorch `version`, installed first if need be."""
    parts = re.fullmatch(r"v?(\d+\.\d+)(\.\d+)?(\+\w+)?", version.strip().lower())
    if not parts:
        sys.exit(f"typetorch: {version!r} is not a PyTorch version such as {DEFAULT_VERSION}")
    version = parts[1] + (parts[2] or ".0") + (parts[3] or "")
    venv = Venv(f"torch-{version}")

    def fill(run: Run) -> None:
        say(f"installing PyTorch {version} into {venv.root}, once; a CUDA build takes about 6 GB")
        # Without numpy, every import of torch warns.
        run(venv.python, "-m", "pip", "install", f"torch=={version}", "numpy")

    venv.create(sys.executable, fill)
    return venv


def users_libtorch() -> Path | None:
    """The libtorch that the environment names, by torch-sys's order of precedence."""
    if "LIBTORCH_USE_PYTORCH" in os.environ:
        find = "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s else '')"
        if not (origin := output("python3", find)):
            sys.exit("typetorch: LIBTORCH_USE_PYTORCH is set, but python3 has no torch package")
        return Path(origin).parent
    if folder := os.environ.get("LIBTORCH"):
        if not (Path(folder).is_absolute() and Path(folder, "lib").is_dir()):
            sys.exit(
                f"typetorch: LIBTORCH is {folder!r}, which is not the absolute path of a libtorch "
                "folder, with `lib` inside. Correct it, or unset it to have one installed."
            )
        return Path(folder)
    return None


def reference_for(libtorch: Path) -> Venv:
    """A venv of ours in which PyTorch runs. A user's wheel is borrowed, and never written to."""
    libtorch = libtorch.resolve()
    if libtorch.is_relative_to(CACHE.resolve()):
        return Venv(libtorch.relative_to(CACHE.resolve()).parts[0])
    # A wheel is in PREFIX/lib/pythonX.Y/site-packages/torch.
    name = libtorch.parent.parent.name
    search = f"{libtorch.parent.parent.parent.parent / 'bin'}{os.pathsep}{os.environ['PATH']}"
    python = shutil.which(name, path=search) if name.startswith("python") else None
    if not python:
        return pytorch()
    venv = Venv(f"borrowed-{digest(bytes(libtorch))}")

    def fill(_: Run) -> None:
        (venv.site_packages() / "borrowed.pth").write_text(f"{libtorch.parent}\n")
        torchrun = venv.python.with_name("torchrun")
        torchrun.write_text('#!/bin/sh\nexec "${0%/*}/python" -m torch.distributed.run "$@"\n')
        torchrun.chmod(0o755)

    venv.create(python, fill)
    return venv


@contextmanager
def short_errors() -> Iterator[None]:
    """Ends a script with one line where Python would print a traceback."""
    try:
        yield
    except KeyboardInterrupt:
        say("interrupted; run the same command to start again")
        sys.exit(130)
    except subprocess.CalledProcessError as error:
        sys.exit(f"typetorch: `{' '.join(map(str, error.cmd))}` failed, for the reason above")
    except OSError as error:
        sys.exit(f"typetorch: {error}")
