"""Telling an address from a path, and showing an address without its secrets."""

import re

from weighthost.errors import UsageError

BUCKETS = ("s3", "gs", "az")
WEB = ("https", "http")

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
# In a bucket's key, `?` is text, unless a signed URL's query has been pasted there.
_SIGNED = re.compile(r"\?(.*[&-])?sig(nature)?=.*", re.IGNORECASE | re.DOTALL)


def scheme_of(source: object) -> str | None:
    match = _SCHEME.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None


def is_address(source: object) -> bool:
    return scheme_of(source) is not None


def is_stored(source: object) -> bool:
    """Whether it is in object storage, or on a web server."""
    return scheme_of(source) in (*BUCKETS, *WEB)


def _has_bare_password(source: str) -> bool:
    """Whether it has a password of which a parser would take a part for the server or the path."""
    rest = source.partition("://")[2]
    if scheme_of(source) == "hf":  # There, `@` begins a revision.
        return bool(re.match(r"[^/@]*:.*@", rest, re.DOTALL))
    server = re.split("[/?#]", rest)[0]
    # `name:123/a@b` may have a port, or a password. But no user is called as these servers are.
    is_no_user = re.fullmatch(r"(\[.*\]|\d+(\.\d+){3}|localhost)(:\d+)?", server)
    return "@" in rest[len(server) :] and ":" in server and not is_no_user


def check_password(source: str) -> None:
    if _has_bare_password(source):
        remedy = "give the credentials in the environment"
        if scheme_of(source) in WEB:
            remedy = (
                "in a password, write %2F for /, %3F for ?, %23 for # and %40 for @; "
                "if there is no password, write %40 for each @ after the server's name"
            )
        raise UsageError(f"the password in {shown(source)} cannot be used; {remedy}")


def shown(source: str) -> str:
    """A URL's query and password may be all that it takes to read it."""
    scheme = scheme_of(source)
    if scheme and _has_bare_password(source):
        return f"{scheme}://..."
    if scheme in (None, "hf"):
        return source
    rest = source.strip().partition("://")[2]
    rest = _SIGNED.sub("", rest) if scheme in BUCKETS else re.split("[?#]", rest)[0]
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def without_secrets(text: str) -> str:
    """A library's error, which may quote an endpoint or the signed URL that a redirect led to."""
    text = re.sub(r"\w+://[^\s\"']+", lambda url: shown(url[0]), text)
    return re.sub(r"\?[\w-]+=[^\s\"']+", "", text)  # Some quote a path and its query alone.
