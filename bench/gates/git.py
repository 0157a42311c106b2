"""Access to the commits of a git repository, and temporary checkouts of them."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bench.config.specs import Checkout
from bench.errors import BadInputError


class Commit(NamedTuple):
    id: str  # The abbreviated commit hash.
    subject: str


class Repository:
    def __init__(self, path: Path) -> None:
        hint = "Run the command inside the git repository that contains the model."
        self.root = Path(_run_git(path, "rev-parse", "--show-toplevel", hint=hint).strip()).resolve()

    @property
    def working_tree(self) -> Checkout:
        return Checkout("the working tree", str(self.root), str(self.root))

    def list_commits(self, first: str, last: str) -> list[Commit]:
        """Return commit `first`, followed by the first-parent commits after it up to `last`."""
        start = self._resolve_commit(first)
        commit_range = f"{start}..{self._resolve_commit(last)}"
        log_arguments = ("log", "--no-show-signature", "--format=%h %s")
        lines = _run_git(self.root, *log_arguments, "-1", start) + _run_git(
            self.root, *log_arguments, "--first-parent", "--reverse", commit_range
        )
        return [Commit(*line.split(" ", 1)) for line in lines.split("\n") if line]

    def create_checkout(self, revision: str, directory: Path) -> Checkout:
        """Copy the files of `revision` into `directory` without modifying the repository.

        This uses a separate git index, because `git archive` may omit files.
        """
        checkout_root = directory.resolve() / "files"
        checkout_root.mkdir(parents=True)
        index_environment = {"GIT_INDEX_FILE": str(directory.resolve() / "index")}
        _run_git(self.root, "read-tree", self._resolve_commit(revision), environment=index_environment)
        _run_git(
            self.root, "checkout-index", "--all", f"--prefix={checkout_root.as_posix()}/", environment=index_environment
        )
        self._symlink_ignored_files(checkout_root)
        return Checkout(revision, str(self.root), str(checkout_root))

    def _resolve_commit(self, revision: str) -> str:
        arguments = ("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        return _run_git(self.root, *arguments, hint="Fetch that commit first.").strip()

    def _symlink_ignored_files(self, checkout_root: Path) -> None:
        """Symlink git-ignored files into `checkout_root`.

        The model may need ignored weights, data or generated modules.
        """
        ignored_paths = _run_git(
            self.root, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        for path in map(Path, filter(None, ignored_paths.split("\0"))):
            if "__pycache__" not in path.parts:
                # `symlink_to` raises OSError if the commit contains `path`, or lacks its parent directory.
                with suppress(OSError):
                    (checkout_root / path).symlink_to(self.root / path)


def _run_git(directory: Path, *arguments: str, hint: str = "", environment: dict[str, str] | None = None) -> str:
    command = ["git", "-C", str(directory), *arguments]
    try:
        process = subprocess.run(
            command, capture_output=True, encoding="utf-8", errors="replace", env=os.environ | (environment or {})
        )
    except FileNotFoundError:
        raise BadInputError(
            f"Comparing commits requires git, which was not found on PATH={os.environ.get('PATH', '')[:200]!r}."
        ) from None
    if process.returncode:
        raise BadInputError(f"git {' '.join(arguments)} failed: {process.stderr.strip()}. {hint}".strip())
    return process.stdout
