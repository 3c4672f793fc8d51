"""The runtime's functions that xipc calls for every item."""

from hip import hip

from xipc.backend import EntryPoints, NativeCall
from xipc_hip.calls import Error, Gpu, address_of

AT_LEAST, ALL_BITS = 0, (1 << 64) - 1
_INFERRED = int(hip.hipMemcpyKind.hipMemcpyDefault)
_BUFFER_ID = int(hip.hipPointer_attribute.HIP_POINTER_ATTRIBUTE_BUFFER_ID)


def _call(name: str, *arguments: int | str) -> NativeCall:
    return NativeCall(address_of(name), arguments)


def entry_points(gpu: Gpu) -> EntryPoints:
    # There is no `query`, so every write goes through its stream. hipStreamQuery enqueues a marker
    # on the null stream, and some runtimes ruin another thread's capture even in relaxed mode.
    return EntryPoints(
        get_current=_call("hipGetDevice", "out"),
        set_current=_call("hipSetDevice", "value"),
        current=gpu.index,
        clear_error=_call("hipGetLastError"),
        capturing=_call("hipStreamIsCapturing", "stream", "out"),
        not_ready=int(Error.hipErrorNotReady),
        independent=_call("hipStreamGetFlags", "stream", "out"),
        write=_call("hipStreamWriteValue64", "stream", "ptr", "value", 0),
        wait=_call("hipStreamWaitValue64", "stream", "ptr", "value", AT_LEAST, ALL_BITS),
        copy=_call("hipMemcpyAsync", "dst", "src", "nbytes", _INFERRED, "stream"),
        record=_call("hipEventRecord", "event", "stream"),
        query_event=_call("hipEventQuery", "event"),
        identity=_call("hipPointerGetAttribute", "out", _BUFFER_ID, "ptr"),
    )
