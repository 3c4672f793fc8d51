"""A trainer's calls to vLLM: over HTTP, to an `LLM` in this process, or through a client."""

import importlib
import os
from contextlib import suppress
from typing import Any

import msgspec

import xipc
from xipc.backend.errors import RequestFailedError
from xipc.integrations.pushing.http import Server
from xipc.integrations.pushing.order import Order
from xipc.integrations.pushing.trainer import UNFINISHED, Engine, barred_on_failure
from xipc.runtime.hints import Foreign

TESTED = "0.36.0"
_FLAGS = """--weight-transfer-config '{"backend": "xipc"}'"""
_MISSING = (
    f"give the server's address with no route, and start vllm serve with VLLM_SERVER_DEV_MODE=1 "
    f"and {_FLAGS}. If you have, this vLLM has an interface that xipc does not know; xipc was "
    f"tested with {TESTED}."
)


def control_of(engine: Any, timeout: float, api_key: str | None = None) -> Engine | None:
    if engine is None:
        return None
    if isinstance(url := getattr(engine, "base_url", engine), str):
        return _Served(Server(url, timeout, api_key, _MISSING))
    if hasattr(llm := getattr(engine, "llm", engine), "llm_engine"):
        return _InProcess(llm)
    if hasattr(engine, "init_weight_transfer_engine"):
        return _Client(engine)
    raise TypeError(f"expected a server's address or a vllm.LLM, not {type(engine).__name__}")


class _Client(Engine):
    """One with the four calls of vLLM's `VLLMWeightSyncClient`. Pausing is left to its user."""

    def __init__(self, client: Foreign) -> None:
        self._client, self.key = client, os.urandom(8).hex()

    def join(self, order: Order, report: xipc.Buffer) -> None:
        self._client.init_weight_transfer_engine({"order": msgspec.to_builtins(order)})

    def load(self, version: int | None) -> None:
        client = self._client
        try:
            client.start_weight_update()
        except Exception:
            # A trainer that died may have left its update open. vLLM ends one only if it fails.
            with suppress(Exception):
                client.update_weights({"abandon": True})
            client.start_weight_update()
        client.update_weights({"version": version})
        client.finish_weight_update(None if version is None else str(version))


class _InProcess(_Client):
    def __init__(self, llm: Foreign) -> None:
        clients = importlib.import_module("vllm.distributed.weight_transfer.clients")
        super().__init__(clients.LLMWeightSyncClient(llm))
        self._llm = llm

    def load(self, version: int | None) -> None:
        with barred_on_failure(self._llm.llm_engine, "add_request", "step"):
            try:
                super().load(version)
            except Exception as error:
                raise RequestFailedError(f"vLLM refused the push: {error}") from error
            self._llm.reset_prefix_cache(reset_running_requests=True)
            self._llm.reset_encoder_cache()


class _Routes:
    """vLLM's own HTTP client needs vLLM, and drops the server's reason for an error."""

    def __init__(self, server: Server) -> None:
        self._post = server.post

    def init_weight_transfer_engine(self, info: object) -> None:
        try:
            self._post("init_weight_transfer_engine", init_info=info)
        except RequestFailedError as error:
            if "not configured" in str(error) or "Invalid init_info" in str(error):
                raise RequestFailedError(f"{error} Start vllm serve with {_FLAGS}.") from None
            raise

    def start_weight_update(self) -> None:
        self._post("start_weight_update")

    def update_weights(self, info: object) -> None:
        self._post("update_weights", update_info=info)

    def finish_weight_update(self, version: str | None) -> None:
        """The version is set once the server has resumed."""
        self._post("finish_weight_update")


class _Served(_Client):
    def __init__(self, server: Server) -> None:
        super().__init__(_Routes(server))
        self._server, self.key = server, server.url

    def load(self, version: int | None) -> None:
        """A server that its user has paused, or put to sleep, stays so."""
        server = self._server
        before = server.get("weight_info")["weight_version"]
        ours = before == UNFINISHED or not server.get("is_paused")["is_paused"]
        if ours:
            server.post("update_weight_version", new_version=UNFINISHED)
        try:
            server.post("pause?mode=keep&clear_cache=true")
        except RequestFailedError:
            server.post("update_weight_version", new_version=before)
            raise
        try:
            super().load(version)
        except RequestFailedError as error:
            raise RequestFailedError(f"{error} It stays paused until a push succeeds.") from None
        if ours:
            server.post("resume")
        after = "default" if before == UNFINISHED else before
        server.post("update_weight_version", new_version=after if version is None else str(version))
