"""obstore's errors, in words for a user. Its own text can hold a URL's query, or a token."""

import contextlib
import http.client
import re
import urllib.error
from collections.abc import Iterator

from weighthost._source import address
from weighthost._source.files import failure
from weighthost.errors import SourceError, WeightHostError

CHANGED = "it changed while it was being read; load it again"
NO_RANGES = "its server sends no ranges; download it, and load the file"

_CREDENTIALS = {
    "s3": "check the address, and AWS_PROFILE or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs": "check the address, and GOOGLE_APPLICATION_CREDENTIALS",
    "az": "check the address, AZURE_STORAGE_ACCOUNT, and that account's key or token",
}
_FOR_A_URL = "check the address and, if it is signed, that it is whole and has not expired"
_NETWORK = "check the address, the endpoint and the network, or try later"

# What obstore's text, or the name of one of Python's errors, has where no status came.
_REFUSALS = {
    r"RangeNotSupported|NotPartial": NO_RANGES,
    r"EmptySegment|BadSegment|Could not parse path": (
        "a key there has an empty part, `.`, `..` or a control character; rename that object"
    ),
}
_FAULTS = {
    r"BareRedirect": "it is in another region; set AWS_REGION to its bucket's",
    r"InvalidCertificate|SSLCertVerificationError": (
        "its server's certificate is not trusted; SSL_CERT_FILE names others"
    ),
    r"ConnectionRefused": f"the connection was refused; {_NETWORK}",
    r"dns error|gaierror": f"its server's name is not known; {_NETWORK}",
    r"TimedOut|kind: Timeout|TimeoutError": f"its server does not answer; {_NETWORK}",
    r"Incomplete(Body|Message|Read)|ConnectionReset|UnexpectedEof|kind: Interrupted|Disconnected": (
        f"the connection was dropped, again and again; {_NETWORK}"
    ),
}


class RefusedError(Exception):
    """The server has answered that it does not give this. Another address might do."""

    def __init__(self, status: int, error: SourceError) -> None:
        self.status, self.error = status, error


@contextlib.contextmanager
def explained(shown: str, *, refusals: bool = False) -> Iterator[None]:
    """With `refusals`, those are raised as RefusedError."""
    try:
        yield
    except (WeightHostError, RefusedError):
        raise
    except Exception as cause:
        # urllib wraps the error that it met.
        text = repr(cause.reason) if isinstance(cause, urllib.error.URLError) else str(cause)
        if isinstance(cause, ConnectionError | TimeoutError | http.client.IncompleteRead):
            text = repr(cause)
        status, why = _explain(text, address.scheme_of(shown) or "")
        error = failure(shown, why)
        is_refusal = refusals and 400 <= status < 500 and status not in (408, 429)
        raise (RefusedError(status, error) if is_refusal else error) from None


def _explain(text: str, scheme: str) -> tuple[int, str]:
    """The status, or 0 if there is none, and the cause with its remedy."""
    credentials = _CREDENTIALS.get(scheme, _FOR_A_URL)
    if re.search(r"TokenRequest|Error performing token request", text):
        return 0, f"there are no credentials that work; {credentials}"
    if answer := re.search(r"non-2xx status code: ((\d{3})[A-Za-z -]*)", text):
        status, code = int(answer[2]), re.search(r"<Code>([A-Za-z]{1,64})</Code>", text)
        said = answer[1].strip() + (f", {code[1]}" if code else "")
        if status == 412:
            return status, CHANGED
        if status == 404:
            return status, f"it does not exist ({said}); check the address"
        if region := re.search(r"<Region>([a-z0-9-]{1,32})</Region>", text):
            return 0, f"it is in another region; set AWS_REGION={region[1]}"
        if status in (400, 401, 403):
            return status, f"access was refused ({said}); {credentials}"
        return status, f"its server answered {said}; try later"
    details = text.partition("\n\nDebug source:")[2] or text
    for sign, why in (_REFUSALS | _FAULTS).items():
        if re.search(sign, details):
            return 400 if sign in _REFUSALS else 0, why
    line = address.without_secrets(text.partition("\n")[0])
    return 0, f"{line:.300}; {_NETWORK if 'Error performing' in line else credentials}"
