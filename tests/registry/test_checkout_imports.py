"""Detection of modules that a base commit's worker imported from the working tree."""

import sys
from types import SimpleNamespace

import pytest

from bench import BadInputError
from bench.config.specs import Checkout
from bench.registry.importing import check_no_working_tree_imports


@pytest.fixture
def check_module_file(tmp_path, monkeypatch):
    """Return a function that checks one loaded module, in a repository that contains a virtual environment."""
    root = tmp_path.resolve() / "repository"
    site_packages = root / ".venv" / "site-packages"
    for directory in (root / "package", site_packages / "library"):
        directory.mkdir(parents=True)
        (directory / "net.py").touch()
    (site_packages / "linked_package").symlink_to(root / "package")
    (site_packages / "library" / "linked_net.py").symlink_to(root / "package" / "net.py")

    def check_imports(relative_path):
        monkeypatch.setitem(sys.modules, "loaded", SimpleNamespace(__file__=str(root / relative_path)))
        check_no_working_tree_imports(Checkout("main", str(root), str(tmp_path / "checkout")))

    return check_imports


def test_installed_module_is_accepted(check_module_file):
    assert check_module_file(".venv/site-packages/library/net.py") is None


@pytest.mark.parametrize(
    "relative_path",
    ["package/net.py", ".venv/site-packages/linked_package/net.py", ".venv/site-packages/library/linked_net.py"],
)
def test_working_tree_module_is_rejected(check_module_file, relative_path):
    with pytest.raises(BadInputError, match="loaded is imported from the working tree, not from main"):
        check_module_file(relative_path)
