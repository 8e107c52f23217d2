"""A small model whose answers say which version gave them, and what is known of its followers."""

from processes import eventually
from unedited_server import Twice as Twice

_FOLLOWING = """
import warnings, torch, followers
warnings.simplefilter("ignore")
weighthost.install(follow=True)
net, x = followers.Twice(), torch.ones(1)
ask = lambda: sorted(followers.values(net(x.to(net.encoder.weight))))
"""


def start_following(new_worker, folder, code, **options):
    """A worker under `--follow`, with a `net` and an `ask`, that has run `code` in `folder`."""
    (worker := new_worker(cwd=folder, **options))(f"{_FOLLOWING}{code}\npass")
    return worker


def values(tensor):
    return set(tensor.flatten().tolist())


def behind(daemon):
    return [c.behind for each in daemon.client.list() for c in each.clients if c.behind]


def shows_as_behind(daemon, reason):
    """Wait until `weightctl ps` gives this reason."""
    try:
        eventually(lambda: reason in daemon.ctl("ps", "--json").stdout)
    except AssertionError as error:
        error.add_note(daemon.ctl("ps", "--json").stdout)
        raise
