"""The weight-transfer backend `xipc`, for vLLM's workers and for its trainer's interface."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import msgspec

import vllm_xipc
from xipc.backend.errors import ClosedError
from xipc.integrations.pushing import trainer
from xipc.integrations.pushing.order import Order
from xipc.integrations.pushing.worker import Inlet
from xipc.integrations.torch import residence
from xipc.integrations.vllm import interface
from xipc.integrations.vllm.control import control_of
from xipc.integrations.vllm.reloading import reload
from xipc.runtime.hints import Foreign

vllm_xipc.register()  # vLLM loads no plug-ins in a trainer


@dataclass
class _InitInfo:
    order: dict[str, Any]


@dataclass
class _UpdateInfo:
    version: int | None = None
    abandon: bool = False


class WorkerEngine(interface.WeightTransferEngine):  # type: ignore[misc]
    """A whole reload is one call. So a trainer that dies between calls leaves a working model."""

    init_info_cls, update_info_cls = _InitInfo, _UpdateInfo
    _inlet: Inlet | None = None

    def init_transfer_engine(self, init_info: _InitInfo) -> None:
        self.shutdown()
        order = msgspec.convert(init_info.order, Order)
        self._inlet = Inlet(self.device, order)
        try:
            residence.make_own(self.model)
        except BaseException:
            self.shutdown()
            raise

    def start_weight_update(self) -> None:
        """See `receive_weights`."""

    def finish_weight_update(self) -> None:
        """See `receive_weights`."""

    def receive_weights(self, update_info: _UpdateInfo) -> None:
        if update_info.abandon:
            raise ClosedError("xipc: an update that an earlier trainer left open is abandoned")
        if (inlet := self._inlet) is None:
            raise ClosedError("xipc: call init_weight_transfer_engine before each push")
        try:
            with inlet.weights(update_info.version) as weights:
                reload(self.model, weights, inlet.order.strict, self.model_config, self.device)
        finally:
            if inlet.order.report is not None:
                self.shutdown()

    def shutdown(self) -> None:
        inlet, self._inlet = self._inlet, None
        if inlet is not None:
            inlet.close()


@dataclass
class TrainerInitInfo(interface.TrainerInitInfo):  # type: ignore[misc]
    """For `WeightTransferTrainerFactory.trainer_init`. The fields are as for `push`."""

    backend: ClassVar[str] = "xipc"
    lock_step: bool = False
    strict: bool = True
    dtype: Any = None
    timeout: float = 300.0


class TrainerEngine(interface.TrainerWeightTransferEngine):  # type: ignore[misc]
    init_info_cls = TrainerInitInfo
    _info: TrainerInitInfo

    @classmethod
    def trainer_init(cls, init_info: Foreign, *, client: Foreign, source: Foreign = None) -> Self:
        if source is None or not source.implements_iter_full():
            raise ValueError("the backend xipc needs a source that has iter_full, as ModuleSource")
        if len(source.owned_names(init_info.rank)) < len(source.metadata):
            raise ValueError("the backend xipc needs every rank of the trainer to have every layer")
        self = cls(client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank)
        self._info = init_info
        return self

    def send_weights(self) -> None:
        info = self._info
        engine = control_of(self.client if self.is_sender else None, info.timeout)
        weights = ((name, tensor.detach()) for name, tensor in self.source.iter_full())
        options = info.lock_step, info.strict, info.dtype, info.timeout
        trainer.push(weights, engine, None, *options, self.source.metadata)
