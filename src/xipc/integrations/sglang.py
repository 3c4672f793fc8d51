"""Pushing weights to SGLang, through its `--custom-weight-loader`. See docs/engines.md.

Importing this does not import SGLang, so a trainer can `push` without it.
"""

import base64
import importlib
import logging
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import msgspec

import xipc
from xipc.backend.errors import BackendUnavailableError, RequestFailedError, XipcError
from xipc.integrations.pushing import completeness, trainer
from xipc.integrations.pushing.http import Server
from xipc.integrations.pushing.order import DONE, REPORT_BYTES, Order
from xipc.integrations.pushing.trainer import UNFINISHED
from xipc.integrations.pushing.worker import Inlet, Report, load_into
from xipc.runtime.hints import AnyArray, Foreign
from xipc.runtime.wording import some_of
from xipc.sharing.protocol.messages import printable

__all__ = ["load", "push"]

TESTED = "1.0.1"
_LOADER = f"{__name__}.load"
_UNKNOWN = f"this SGLang has an interface that xipc does not know; xipc was tested with {TESTED}"
_inlets: list[Inlet] = []


class _Request(msgspec.Struct):
    order: Order
    loads: bool
    """Otherwise the worker only joins."""
    version: int | None = None


def push(
    weights: Any,
    engine: Any,
    version: int | None = None,
    *,
    lock_step: bool = False,
    strict: bool = True,
    dtype: Any = None,
    timeout: float = 300.0,
    api_key: str | None = None,
) -> None:
    """As `xipc.integrations.vllm.push`, to an SGLang server's address or an `sglang.Engine`.

    It must have been started with `--custom-weight-loader xipc.integrations.sglang.load`. A server
    resumes afterwards even if it was paused before.

    Args:
        weights: As for vLLM.
        engine: The server's address, an `sglang.Engine`, or `None`.
        version: As for vLLM.
        lock_step: As for vLLM.
        strict: As for vLLM.
        dtype: As for vLLM.
        timeout: As for vLLM.
        api_key: The server's `--admin-api-key`, without which it takes no weights.

    Examples:
        >>> xipc.integrations.sglang.push(model, "http://127.0.0.1:30000", step)  # doctest: +SKIP
    """
    control: _Control | None = None
    if isinstance(engine, str):
        control = _Served(Server(engine, timeout, api_key, _UNKNOWN))
    elif engine is not None:
        control = _InProcess(engine)
    trainer.push(weights, control, version, lock_step, strict, dtype, timeout)


def load(model: Any, named_tensors: list[tuple[str, AnyArray]]) -> None:
    """The function for `--custom-weight-loader`, which only `push` calls.

    An exception would end the server, so it writes its outcome to the trainer's report instead.

    Args:
        model: SGLang's.
        named_tensors: One empty tensor, whose name is the trainer's request.

    Examples:
        >>> sglang.Engine(model_path=path, custom_weight_loader=["xipc.integrations.sglang.load"])
        ... # doctest: +SKIP
    """
    report = None
    with xipc.open("host") as host:
        try:
            request = msgspec.json.decode(named_tensors[0][0], type=_Request)
            report = Report(host, request.order.report or "")
            _serve(model, request)
            report.write(DONE)
        except Exception as error:
            logging.getLogger(__name__).exception("xipc: the push has failed")
            if report is not None:
                report.write(f"{type(error).__name__}: {error}")


def _serve(model: Any, request: _Request) -> None:
    inlet = _inlets.pop() if _inlets else None
    try:
        if not request.loads:
            _inlets.append(Inlet(next(model.parameters()).device, request.order))
        elif inlet is None or inlet.order != request.order:
            raise RequestFailedError("another trainer has begun a push meanwhile")
        else:
            with inlet.weights(request.version) as weights:
                (_load_all if request.order.strict else _load_some)(model, weights)
    finally:
        if inlet is not None:
            inlet.close()


def _load_all(model: Any, weights: Iterable[tuple[str, AnyArray]]) -> None:
    with completeness.all_written(model, partial(_is_loaded, model)):
        load_into(model, weights)


def _load_some(model: Any, weights: Iterable[tuple[str, AnyArray]]) -> None:
    """SGLang's models skip the names that they do not know, even if that is all of them."""
    import torch

    known, names, copies = dict(model.named_parameters()), list[str](), list[object]()

    class NotingCopies(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if call is torch.Tensor.copy_:
                copies.append(call)
            return call(*args, **kwargs or {})

    def noting_names() -> Iterator[tuple[str, AnyArray]]:
        for pair in weights:
            names.append(pair[0])
            yield pair

    with NotingCopies():  # it misses the copies that some models make on other threads
        load_into(model, noting_names())
    if not copies and known.keys().isdisjoint(names):
        raise ValueError(f"the model knows none of the names {some_of(names)}; use a checkpoint's")


def _is_loaded(model: Any, path: str, parameter: AnyArray) -> bool:
    """A quantisation gives a loader to what comes from a checkpoint, and computes the rest."""
    layer = model.get_submodule(path.rpartition(".")[0])
    return hasattr(parameter, "weight_loader") or not hasattr(layer, "quant_method")


class _Control(trainer.Engine):
    """SGLang calls a loader only within an update, so the workers join in that too."""

    def join(self, order: Order, report: xipc.Buffer) -> None:
        info = self._info()
        self._order, self._report = order, report
        try:
            self._workers, loaders = info["tp_size"] * info["pp_size"], info["custom_weight_loader"]
        except (KeyError, TypeError):
            raise BackendUnavailableError(_UNKNOWN) from None
        if _LOADER not in (loaders or ()):
            raise RequestFailedError(f"start SGLang with --custom-weight-loader {_LOADER}")
        try:
            self._begin()
            self._ask(_Request(order, loads=False))
        except Exception:
            self.abandon()
            raise

    def _ask(self, request: _Request) -> None:
        import torch.multiprocessing

        self._report.write(bytes(self._workers * REPORT_BYTES))
        self._send([(msgspec.json.encode(request).decode(), torch.empty(0, device="cpu"))])
        for worker in range(self._workers):
            text = self._report.read(worker * REPORT_BYTES, REPORT_BYTES).rstrip(b"\0")
            if (outcome := printable(text.decode(errors="replace"), REPORT_BYTES)) != DONE:
                unseen = "it cannot reach this trainer; see XIPC_DIR and XIPC_GROUP"
                raise RequestFailedError(f"SGLang's worker {worker} failed: {outcome or unseen}")

    @abstractmethod
    def _info(self) -> Any: ...
    @abstractmethod
    def _begin(self) -> None: ...
    @abstractmethod
    def _send(self, named_tensors: list[tuple[str, AnyArray]]) -> None: ...


class _Served(_Control):
    def __init__(self, server: Server) -> None:
        self._server, self.key = server, server.url

    def load(self, version: int | None) -> None:
        try:
            self._ask(_Request(self._order, True, version))
            self._server.post("end_weight_update")
        except RequestFailedError as error:
            raise RequestFailedError(f"{error}. It stays paused until a push succeeds.") from None
        self._server.post("continue_generation")
        after = "default" if self._before == UNFINISHED else self._before
        self._set_version(after if version is None else str(version))

    def abandon(self) -> None:
        with suppress(XipcError):
            self._server.post("end_weight_update")
        if self._before != UNFINISHED:
            with suppress(XipcError):
                self._server.post("continue_generation")
                self._set_version(self._before)

    def _info(self) -> Any:
        self._before = self._server.get("model_info").get("weight_version") or "default"
        return self._server.get("server_info")

    def _begin(self) -> None:
        post = self._server.post
        self._set_version(UNFINISHED)
        post("pause_generation", mode="retract")
        if self._before == UNFINISHED:
            with suppress(RequestFailedError):  # the last trainer may have left its update open
                post("end_weight_update")
        post("begin_weight_update", selector="target")

    def _send(self, named_tensors: list[tuple[str, AnyArray]]) -> None:
        payload = base64.b64encode(ForkingPickler.dumps(named_tensors)).decode()
        self._server.post(
            "update_weights_from_tensor",
            serialized_named_tensors=[payload] * self._workers,
            load_format=_LOADER,
            selector="target",
        )

    def _set_version(self, version: str) -> None:
        self._server.post("update_weight_version", new_version=version, abort_all_requests=False)


class _InProcess(_Control):
    def __init__(self, engine: Foreign) -> None:
        if not hasattr(engine, "update_weights_from_tensor"):
            raise TypeError(f"expected an address or an sglang.Engine, not {type(engine).__name__}")
        if not hasattr(engine, "begin_weight_update"):
            raise BackendUnavailableError(_UNKNOWN)
        self._engine, self.key = engine, os.urandom(8).hex()

    def load(self, version: int | None) -> None:
        engine, manager = self._engine, self._engine.tokenizer_manager
        with trainer.barred_on_failure(manager, "generate_request"):
            try:
                self._ask(_Request(self._order, True, version))
            finally:
                _check(engine.end_weight_update())
        if version is not None:
            requests = importlib.import_module("sglang.srt.managers.io_struct")
            news = requests.UpdateWeightVersionReqInput(
                new_version=str(version), abort_all_requests=False
            )
            engine.loop.run_until_complete(manager.update_weight_version(news))

    def abandon(self) -> None:
        self._engine.end_weight_update()

    def _info(self) -> Any:
        return self._engine.get_server_info()

    def _begin(self) -> None:
        _check(self._engine.begin_weight_update())

    def _send(self, named_tensors: list[tuple[str, AnyArray]]) -> None:
        _check(self._engine.update_weights_from_tensor(named_tensors, _LOADER))


def _check(outcome: tuple[bool, str]) -> None:
    if not outcome[0]:
        raise RequestFailedError(f"SGLang refused the push: {outcome[1]}")
