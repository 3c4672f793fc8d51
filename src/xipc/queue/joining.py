"""Becoming a member of another process's queue."""

from collections.abc import Callable
from functools import partial

from xipc._native import ext
from xipc.backend.errors import PeerLostError, StaleHandleError, os_error
from xipc.memory.buffer import Buffer
from xipc.queue.board import Board
from xipc.queue.welcome import QueueWelcome
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.service.joining import join
from xipc.sharing.importing.importer import import_tree
from xipc.sharing.protocol.messages import malformed


def join_queue(
    context: Context, folder: str, target: str, deadline: Deadline, check_open: Callable[[], object]
) -> Board:
    """`target` is the queue's name, or its handle."""
    joined = join(QueueWelcome, context, folder, target, deadline, check_open)
    board = Board(joined.welcome, partial(_import_replies, context, folder, joined.welcome.replies))
    socket = joined.connection.transport.socket
    try:
        for cell in board.control.cells_of(board.number):
            board.guards.append(ext.Guard(cell, cause=ext.Cause.EXPORTER_LOST, fd=socket.fileno()))
    except OSError as error:
        raise os_error("watch the queue's owner", error) from None
    return board


def _import_replies(context: Context, folder: str, handle: str, deadline: Deadline) -> Buffer:
    try:
        data = import_tree(context, folder, handle, deadline, what="replies").root
    except StaleHandleError:
        raise PeerLostError("the queue's owner has gone; join its successor") from None
    if not isinstance(data, Buffer):
        raise malformed("a queue's replies have no memory")
    return data
