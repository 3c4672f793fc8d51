"""Becoming a member of another process's queue."""

from collections.abc import Callable

from xipc._native import ext
from xipc.backend.errors import os_error
from xipc.queue.board import Board
from xipc.queue.welcome import QueueWelcome
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.service.joining import join
from xipc.sharing.protocol.messages import NO_TERMS, Terms


def join_queue(
    context: Context,
    folder: str,
    target: str,
    copy: bool | None,
    deadline: Deadline,
    check_open: Callable[[], object],
    terms: Terms = NO_TERMS,
) -> Board:
    """`target` is the queue's name, or its handle."""
    joined = join(QueueWelcome, context, folder, target, deadline, check_open, terms)
    board = Board(joined.welcome, copy, joined.fds)
    board.map_to_read(folder, joined.welcome.to_read, deadline)
    socket = joined.connection.transport.socket
    try:
        for cell in board.control.cells_of(board.number):
            board.guards.append(ext.Guard(cell, cause=ext.Cause.EXPORTER_LOST, fd=socket.fileno()))
    except OSError as error:
        raise os_error("watch the queue's owner", error) from None
    return board
