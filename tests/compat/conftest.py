import contextlib

import pytest

from processes import Worker
from releases import RELEASES, skip_unless_releases_start


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def release(request):
    skip_unless_releases_start()
    return request.param


@pytest.fixture(scope="session")
def released_python(release):
    with contextlib.closing(Worker("/nonexistent/weighthost.sock", release.environment)) as worker:
        assert worker("weighthost.__file__").startswith(str(release.root / "client"))
        worker("import dataclasses, gc, pickle, stock, torch; known = {*globals(), 'known'}")
        yield worker


@pytest.fixture
def released(released_python, daemon):
    """A worker with the release's `weighthost`, and its `client` for the test's daemon."""
    released_python(f"os.environ['WEIGHTHOST_SOCKET'] = {daemon.socket!r}")
    released_python("client = weighthost.Client()")
    yield released_python
    released_python("[globals().pop(name) for name in globals().keys() - known]; gc.collect()")
