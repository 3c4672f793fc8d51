"""Which version each of a subscriber's calls takes. Each function is a `Wish`, or makes one."""

from functools import partial

from xipc.runtime.arguments import integer
from xipc.weights.link import Link, Wish
from xipc.weights.pages import NUMBER_LIMIT


def unapplied(link: Link) -> tuple[int, int]:
    return link.newest_from(max(link.applied + 1, link.seen))


def unseen(link: Link) -> tuple[int, int]:
    return link.newest_from(link.seen + 1)


def newest(link: Link) -> tuple[int, int]:
    """For `latest`. A dead publisher's last is not given a second time.

    If it were, a loop over `latest` would never learn that the publisher has gone.
    """
    return link.newest_from(max(1, link.seen + bool(link.cell.failure())))


def exactly(number: int | None, otherwise: Wish) -> Wish:
    if number is None:
        return otherwise
    return partial(Link.numbered, number=integer("version", number, NUMBER_LIMIT))
