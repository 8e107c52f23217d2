"""The test packages themselves, which the other tests take on trust."""

import re
import zipfile

import pytest

from kinds import Kind


def built_in(path):
    """Inductor ends a wrapper's source with the command that compiled it."""
    with zipfile.ZipFile(path) as archive:
        (source,) = (name for name in archive.namelist() if name.endswith(".wrapper.cpp"))
        return re.search(
            r"// Compile cmd\n.*?(\S+)/\w+\.wrapper\.cpp", archive.read(source).decode()
        )[1]


@pytest.mark.slow
def test_models_with_the_same_code_are_built_in_different_directories(package):
    names = ["relu", "retrained", "appended", "pickled", "blob"]
    assert len({built_in(package(name, "cpu")) for name in names}) == len(names)


def test_a_client_of_the_zoo_s_models_does_not_import_the_compiler(host, new_worker):
    """Nor would a real client have it, and the import takes seconds in each worker."""
    host("relu", Kind("memfd"))
    worker = new_worker()
    worker("import stock; stock.answers(weighthost.attach('relu'), 'relu', 'cpu')")
    assert not worker("'torch._dynamo' in sys.modules")
