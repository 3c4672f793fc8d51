"""Accounting for the items that no consumer has finished, and that nobody has been told of.

A request tells its own asker, and a producer that dies unfinished has failed already. What is left
are plain items that have run out of retries, and those that still wait when the queue ends.

The owner answers for both. If it exits while members are still there, it raises `handed_over`, and
they answer instead. `reported` is how many of the first sort have been named in an error.

The last consumer may close while items wait. It has then declined them, and raises `declined` to
the number that have been put. They stay for any other consumer, but it is no loss if none comes.
"""

from xipc._native import ext
from xipc.backend.errors import DriverError, PeerLostError
from xipc.queue.board import Board
from xipc.queue.pages import OWNER, MemberRow


def others(board: Board) -> list[MemberRow]:
    """The members that are still there, but for this one and the owner."""
    rows = board.control.members()
    return [row for row in rows if not row.left and row.number not in (board.number, OWNER)]


def decline_the_rest(board: Board) -> None:
    """For a member that is closing of its own accord."""
    consumes = board.control.member(board.number).consumes
    if (
        consumes
        and not (board.reconnects and board.has_failed())
        and not any(row.consumes for row in others(board))
    ):
        board.control.declined.raise_to(board.counts().put)


def untaken(board: Board, producer: int = 0) -> int:
    """How many items would be lost if the queue ended now. A consumer knows what it leaves."""
    knows = board.control.member(board.number).consumes and not (board.reconnects and producer)
    if not (counts := board.counts()).depth or knows:
        return 0
    return board.untaken(max(0, counts.put - board.control.declined.value()), producer)


def report(board: Board, left: int, why: str) -> None:
    """Raise for `left` items that were not taken, and for those out of retries since the last."""
    lost = board.counts().unheard
    causes = [f"{left} item(s) were not taken, as {why}"] if left else []
    if (new := lost - board.control.reported.raise_to(lost)) > 0:
        causes.append(
            f"{new} item(s) were given up after {board.retries + 1} attempt(s), in each of which "
            "the consumer raised, closed or died"
        )
    if causes:
        raise PeerLostError(f"the queue {board.name!r} has lost items: {'; '.join(causes)}")


def by_a_fault(board: Board, count: int, missed: str, fault: str) -> DriverError:
    return DriverError(
        f"the queue {board.name!r} has lost {count} item(s): this process's GPU failed before "
        f"they {missed} ({fault})"
    )


def answer_as_a_member(board: Board) -> None:
    """For one that has noted its leaving. The owner hands over first and looks second, so at least
    one of the two sees the other."""
    if board.control.handed_over.value():
        left = 0 if others(board) else untaken(board)
        report(board, left, "its owner has exited, and this was its last member")
    elif board.has_failed() and not board.knows_of_failure:
        left = untaken(board, board.number) if board.control.member(board.number).put else 0
        if left:
            raise PeerLostError(
                f"the queue {board.name!r} has lost items: {left} that this process put were not "
                f"taken, as {board.refusal(ext.Refusal.ORPHANED)}"
            )
