"""Asking every process that listens in the folder what it shares. Root asks those of all users."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from socket import socket as Socket

import msgspec

from xipc.backend.errors import WaitTimeoutError, XipcError
from xipc.runtime.deadline import Deadline
from xipc.sharing.exporting.listing import program_of
from xipc.sharing.importing.client import say_hello
from xipc.sharing.protocol import access, entering, folders, messages, socket_dir
from xipc.sharing.protocol.handle import Address
from xipc.sharing.protocol.transport import Transport

_PATIENCE = 2.0
_EXPORTER = re.compile(r"([0-9a-f]{16})\.sock")


class Process(messages.Listing):
    problem: str | None = None
    """Why it gave no listing."""


class Survey(msgspec.Struct):
    folder: str
    processes: list[Process]


def survey() -> Survey:
    if os.geteuid():
        folder = folders.default_folder()
        addresses = _exporters_in(folder)
    else:
        folder, addresses = folders.given_folder() or folders.folder_for(None), []
        for each in folders.everyones():
            try:
                addresses += _exporters_in(each, anyones=True)
            except XipcError:  # any user can leave something with a folder's name
                if each == folder:
                    raise
    with ThreadPoolExecutor(32) as pool:
        found = [process for process in pool.map(_ask, addresses) if process]
    return Survey(folder, sorted(found, key=lambda process: process.pid))


def _exporters_in(folder: str, anyones: bool = False) -> list[Address]:
    with entering.entered(folder, anyones=anyones) as route:
        matches = map(_EXPORTER.fullmatch, entering.files_in(route))
        return [Address(match[1], folder) for match in matches if match]


def _ask(address: Address) -> Process | None:
    deadline, pid = Deadline(_PATIENCE), 0
    try:
        if (sock := _dial(address, deadline)) is None:
            return None
        with sock:
            pid = access.peer_pid(sock)
            reply = _reply_from(sock, folders.group_of(address.folder), deadline)
        if isinstance(reply, messages.Listing):
            fields = msgspec.structs.asdict(reply)
            return Process(**{**fields, "pid": pid or reply.pid, "program": program_of(reply)})
        refusal = reply.message if isinstance(reply, messages.Refusal) else "it gave no listing"
        problem = messages.printable(refusal)
    except EOFError:
        return None
    except WaitTimeoutError:
        problem = "it does not answer: it is stopped, or holds its GIL"
    except XipcError as error:
        problem = str(error)
    return Process(pid, "", "", [], [], [], problem)


def _dial(address: Address, deadline: Deadline) -> Socket | None:
    while deadline.left():
        with suppress(BlockingIOError):
            return socket_dir.dial(address.folder, address.socket)
        time.sleep(2e-3)
    raise deadline.error("the exporter to accept a connection")


def _reply_from(sock: Socket, group: int | None, deadline: Deadline) -> messages.Reply:
    """It is no `Connection`, which an import could reuse although root does not trust the peer."""
    if os.geteuid() and (why := access.why_distrusted(sock, group)):
        raise XipcError(why)
    transport = Transport(sock)
    with closing(say_hello(transport)):
        transport.post(messages.encode(messages.List()))
        return messages.decode(messages.REPLY, transport.receive(deadline, max_fds=0)[0])
