"""The admin API: each verb of `weightctl` as a method."""

from typing import TYPE_CHECKING

from weighthost._rpc.admin import Admin

if TYPE_CHECKING:
    from weighthost.integrations.ray import Fleet


class Client(Admin):
    """Loads, lists and unloads models.

    >>> client = weighthost.Client()
    >>> client.load("resnet.pt2").version
    1

    Each call makes its own connection, so a Client is safe in threads and across a fork.
    """

    def fleet(self, address: str | None = None, *, timeout: float = 60) -> "Fleet":
        """The verbs of `weightctl fleet`, for the Ray cluster at `address`."""
        from weighthost.integrations.ray import Fleet

        return Fleet(address, socket=self._socket, timeout=timeout)
