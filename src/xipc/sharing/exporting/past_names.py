"""The names that an exporter has given up, so that a misspelt one can be told from them."""

from xipc.sharing.protocol import names

_MOST = 1 << 14


class PastNames:
    """It keeps the latest ones as digests, since a server may use a new name for every export."""

    def __init__(self) -> None:
        self._digests = bytearray()

    def __contains__(self, name: str) -> bool:
        return names.digest(name).to_bytes(8) in self._digests

    def add(self, name: str) -> None:
        if name not in self:
            self._digests += names.digest(name).to_bytes(8)
            del self._digests[: -8 * _MOST]
