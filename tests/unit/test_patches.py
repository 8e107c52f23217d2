"""Patching other libraries: the undo, the registry, and releases that do not fit."""

import contextlib
import importlib
import sys

import pytest

from weighthost._common.patches import Adapter, Library, adapt, adapted, patch
from weighthost.errors import IncompatibleError

LIBRARY = Library("patched_library", "1.9", "1.10")


def doubled(original, *args):
    return 2 * original(*args)


class Base:
    def method(self):
        return 1

    @classmethod
    def of_class(cls):
        return 1

    @staticmethod
    def static():
        return 1


class Derived(Base):
    pass


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Imports the library when it is called."""
    (tmp_path / f"{LIBRARY.name}.py").write_text("def one(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module(LIBRARY.name)
    sys.modules.pop(LIBRARY.name, None)


@pytest.mark.parametrize("name", ["method", "of_class", "static"])
@pytest.mark.parametrize("owner", [Base, Derived, None])
def test_a_patch_is_undone_without_a_trace(owner, name):
    instance = Derived()
    before = dict(vars(owner or instance))
    with patch(owner or instance, name, doubled):
        assert getattr(instance, name)() == 2
    assert getattr(instance, name)() == 1 and dict(vars(owner or instance)) == before


def test_adapters_wait_for_the_import_and_apply_once(library):
    first, second = (Adapter(LIBRARY, LIBRARY.name, {"one": doubled}) for _ in range(2))
    for adapter in (first, first, second):
        adapt(adapter)
    assert library().one() == 4
    adapted.pop(second).close()
    assert library().one() == 2


def test_a_library_that_the_program_has_blocked_is_ignored(library):
    sys.modules[LIBRARY.name] = None
    adapt(Adapter(LIBRARY, LIBRARY.name, {"one": doubled}))
    del sys.modules[LIBRARY.name]
    assert library().one() == 2


def test_a_release_that_lacks_a_name_stays_unpatched(library):
    module, adapter = library(), Adapter(LIBRARY, LIBRARY.name, {"one": doubled, "two": doubled})
    for _ in range(2):
        with pytest.raises(IncompatibleError, match=r"not supported .*install 1\.9 to 1\.10"):
            adapt(adapter)
    adapt(adapter, lambda: contextlib.suppress(IncompatibleError))
    assert module.one() == 1


def test_releases_compare_as_numbers():
    assert LIBRARY.covers("1.10.3+cpu") and not LIBRARY.covers("1.11.0.dev1")
    assert LIBRARY.is_too_old("1.8.9") and not LIBRARY.is_too_old("2.0")


def test_a_module_that_is_half_imported_is_patched_once_it_is_whole(tmp_path, monkeypatch):
    """As when a library's module imports torch, upon which `weightctl run` installs."""
    (tmp_path / "half_imported.py").write_text(
        "from weighthost._common._weighthost_imports import when_imported\n"
        "seen = []\n"
        "when_imported(__name__, lambda module: seen.append(module.LAST))\n"
        "LAST = 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert __import__("half_imported").seen == [1]
