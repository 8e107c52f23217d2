"""Finding and opening a model's files on the client's side, so that the daemon opens no path.

A source lies on a disk, on the Hugging Face hub, in a bucket or on a web server. `disk`, `hub` and
`storage/` each give the same few operations on such files, which `files.Files` lists. `choice` uses
them to take the weights and the small files, by the rules on names in `folders` and `small_files`.
The result is a `Source`, whose file descriptors go to the daemon with the load's `request`. For
object storage these are a socket, on which `streams` answers the loader's requests for ranges.
"""

from weighthost._source.request import Source, open_source

__all__ = ["Source", "open_source"]
