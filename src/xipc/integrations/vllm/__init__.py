"""vLLM on xipc: `--load-format xipc`, and the weight-transfer backend `xipc`. See docs/engines.md.

Importing this does not import vLLM, so a trainer can `push` without it.
"""

from typing import TYPE_CHECKING, Any

from xipc.integrations.pushing import trainer
from xipc.integrations.vllm.control import control_of

if TYPE_CHECKING:
    from xipc.integrations.vllm.transfer import TrainerInitInfo as TrainerInitInfo

__all__ = ["push"]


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
    """Give a vLLM engine new weights, and return when it is generating with them.

    The engine is paused meanwhile, and its caches are cleared. If it fails or the trainer dies
    while it loads, it generates nothing until the next push. Call this on every rank of a sharded
    model.

    Args:
        weights: A PyTorch module, a mapping, or `(name, tensor)` pairs, named as in a checkpoint.
            A PEFT model goes with its adapters merged.
        engine: The address of `vllm serve`, or a `vllm.LLM`. `None` on a rank that has no engine on
            its machine, and only takes part in gathers.
        version: What the engine is to report as its weight version. `None` leaves that as it is.
        lock_step: Send through a ring, and not through a snapshot of all the weights.
        strict: If false, what is left out keeps its old values. vLLM then needs
            `VLLM_RELOAD_MODE=layerwise`.
        dtype: As for `Device.publisher`. The engine casts to its own dtype in any case.
        timeout: Seconds for each step.
        api_key: The server's, if it wants one.

    Raises:
        RequestFailedError: The engine refused or failed. The message has its reason.
        PeerLostError: The engine does not answer, or another rank failed.

    Examples:
        >>> xipc.integrations.vllm.push(model, "http://127.0.0.1:8000", step)  # doctest: +SKIP
    """
    control = control_of(engine, timeout, api_key)
    trainer.push(weights, control, version, lock_step, strict, dtype, timeout)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> type:
        if name != "TrainerInitInfo":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from xipc.integrations.vllm.transfer import TrainerInitInfo

        return TrainerInitInfo
