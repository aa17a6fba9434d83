"""The git revision of this package's source code."""

import json
import os
import subprocess
from importlib import metadata
from pathlib import Path

_PACKAGE_PATH = Path(__file__).resolve().parents[1]


def get_code_revision(package_path: Path = _PACKAGE_PATH) -> str | None:
    """Return the commit that the package in `package_path` comes from.

    Returns:
        In a checkout, its commit, with `-dirty` if the package has uncommitted changes. For an
        installation from a git URL, the commit in its metadata. Otherwise None.
    """
    return _read_checkout_revision(package_path) or _read_installed_revision(package_path)


def _read_checkout_revision(package_path: Path) -> str | None:
    # git searches parent directories, where a virtual environment has the user's own repository.
    if not (package_path.parent / ".git").exists():
        return None
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(package_path), *arguments]
        output = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
        return os.fsdecode(output).strip()

    try:
        run_git("ls-files", "--error-unmatch", "__init__.py", "../setup.py")
        suffix = "-dirty" if run_git("status", "--porcelain", ".") else ""
        return run_git("rev-parse", "HEAD") + suffix
    except (OSError, subprocess.CalledProcessError):
        return None


def _read_installed_revision(package_path: Path) -> str | None:
    for distribution in metadata.distributions(name="neuralkg-sf", path=[str(package_path.parent)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
