"""Becoming a member of another process's queue."""

from collections.abc import Callable
from functools import partial

from xipc._native import ext
from xipc.backend.errors import PeerLostError, StaleHandleError, os_error
from xipc.channel.receiver_ring import field_of
from xipc.memory.buffer import Buffer
from xipc.queue.board import Board
from xipc.runtime.context import Context
from xipc.runtime.deadline import Deadline
from xipc.sharing.importing.rebuild import Import
from xipc.sharing.protocol.handle import meant_as_handle
from xipc.sharing.protocol.messages import malformed
from xipc.sync.timeline import Cause


def join(
    context: Context, folder: str, target: str, deadline: Deadline, check_open: Callable[[], object]
) -> Board:
    """`target` is the queue's name, or its handle."""
    welcome = Import(context, folder, None, None, None, deadline, "queue").run(target, check_open)
    replies = field_of(welcome, "replies", str)
    if not (meant_as_handle(replies) and meant_as_handle(field_of(welcome, "handle", str))):
        raise malformed("a queue with no handle")
    board = Board(welcome, partial(_import_replies, context, folder, replies))
    socket = board.items.storage.lease.connection.transport.socket
    try:
        for cell in board.control.cells_of(board.number):
            board.guards.append(ext.Guard(cell, cause=Cause.EXPORTER_LOST, fd=socket.fileno()))
    except OSError as error:
        raise os_error("watch the queue's owner", error) from None
    return board


def _import_replies(context: Context, folder: str, handle: str, deadline: Deadline) -> Buffer:
    try:
        data = Import(context, folder, None, None, None, deadline, "replies").run(
            handle, lambda: None
        )
    except StaleHandleError:
        raise PeerLostError("the queue's owner has gone; join its successor") from None
    if not isinstance(data, Buffer):
        raise malformed("a queue's replies have no memory")
    return data
