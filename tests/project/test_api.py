"""The public surface is promised, and wrong arguments are refused."""

import inspect
import pickle
from operator import attrgetter

import pytest

import xipc
import xipc.backend

PUBLIC = {
    xipc: """Array BackendStatus BackendUnavailableError Buffer ClosedError Device DriverError Event
        Handle Inspection InvalidHandleError Kind MismatchError NameInUseError
        EndOfStreamError Message Receiver Sender Publisher Subscriber Update Snapshot
        Queue Batch Item Reply Request RequestFailedError Stats PeerStats
        NativeHandle NotExportableError PeerLostError
        Signal StaleHandleError Stream WaitTimeoutError XipcError backends open register wait""",
    xipc.backend: """IN_CONTEXT PINNED SIGNAL Allocation Backend BackendUnavailableError
        Descriptor DeviceInfo Driver DriverError DriverEvent InvalidHandleError Kind Memory
        EntryPoints NativeCall Batch Move Walk Piece Strided NotExportableError VirtualCalls
        VirtualMemory XipcError check_fd_limit hookimpl VIRTUAL WholeMemory PackingDriver
        PackingKernel Conventions call_failed no_peer_access""",
    xipc.Device: """alloc attach backend close copy empty empty_cache event export import_
        index inspect kinds name receiver sender export_native import_native record_stream revoke
        signal stream uuid wait_released publisher subscriber queue""",
    xipc.Buffer: "close device grow kind nbytes ptr read readonly view write",
    xipc.Array: "close device dtype kind nbytes ptr readonly shape strides",
    xipc.Signal: "close ptr readonly set set_on value wait wait_async wait_on",
    xipc.Event: "close done readonly record wait wait_on",
    xipc.Sender: """close disconnect epoch receivers reserve send send_all send_async slot_bytes
        slots wait_for_receivers release_mappings stats""",
    xipc.Receiver: """close dropped fileno id messages poll recv recv_all recv_async recv_into
        missing unexpected""",
    xipc.Publisher: "close epoch publish release stats subscribers version",
    xipc.Subscriber: "close fileno id latest poll update update_async",
    xipc.Queue: """close fileno get get_async get_many get_many_async id items max_items nbytes poll
        put put_async request request_async reserve stats""",
    xipc.Item: "attempt confirm data is_request meta release reply reply_async reserve_reply",
    xipc.Reply: "data meta release",
    xipc.Request: "cancel done result result_async",
    xipc.Message: "confirm data epoch meta release seq time",
    xipc.Stream: "close done handle synchronize",
}


@pytest.mark.parametrize("owner", PUBLIC, ids=lambda owner: owner.__name__)
def test_the_public_names_are_deliberate(owner):
    names = getattr(owner, "__all__", [name for name in dir(owner) if not name.startswith("_")])
    assert set(names) == set(PUBLIC[owner].split())


SIGNATURES = """
open: backend device
register: cls * name
wait: receivers timeout
Receiver.poll: timeout
Device.alloc: nbytes kind stream max_nbytes
Device.attach: module weights * strict device timeout on_lost keep
Device.copy: dst src stream
Device.empty: shape dtype kind stream
Device.empty_cache: timeout
Device.export: obj name readonly once ttl copy stream
Device.import_: handle framework device stream timeout on_lost * keep
Device.receiver: name timeout * copy policy backlog reconnect
Device.record_stream: obj stream
Device.revoke: handle
Device.sender: name slot_bytes slots policy max_receivers max_held * require_receiver kind
Device.queue: name create nbytes max_items retries timeout * reply_nbytes copy kind reconnect
Queue.put: obj meta * stream timeout
Queue.reserve: shape dtype meta framework * stream timeout
Queue.request: obj meta * stream timeout
Queue.get: framework timeout * stream
Queue.get_many: max_items framework timeout * stream
Item.reply: obj meta * stream timeout
Request.result: framework timeout * stream
Device.signal: initial kind
Device.wait_released: handle timeout
Buffer.read: offset nbytes stream
Buffer.view: shape dtype offset strides
Buffer.write: data offset stream
Signal.set_on: stream value
Signal.wait: value timeout
Signal.wait_on: stream value
Sender.disconnect: receiver
Sender.reserve: shape dtype meta framework * stream timeout
Sender.send: obj meta * stream timeout
Sender.send_all: named_arrays meta dtype direct * stream timeout
Sender.release_mappings: timeout
Device.publisher: name snapshots dtype
Device.subscriber: name timeout
Publisher.publish: weights meta * version stream timeout
Publisher.release: timeout
Subscriber.latest: framework timeout * version stream
Subscriber.poll: timeout
Subscriber.update: weights select cast strict timeout * version stream
Subscriber.update_async: weights select cast strict timeout * version stream
Sender.send_async: obj meta * stream timeout
Sender.wait_for_receivers: n timeout
Receiver.messages: framework timeout * stream
Receiver.recv: framework timeout * stream
Receiver.recv_all: framework timeout * stream
Receiver.recv_async: framework timeout * stream
Receiver.recv_into: named_arrays cast strict * select stream timeout
BackendStatus: name available reason
Inspection: kind base nbytes offset device exportable reason
NativeHandle: kind data fds offset nbytes device _kept
Kind: * name exportable reason growable enforces_readonly outlives_exporter max_nbytes stream_waits
"""


@pytest.mark.parametrize("line", SIGNATURES.strip().splitlines())
def test_arguments_keep_their_names_and_order(line):
    path, expected = line.split(": ")
    parameters = inspect.signature(attrgetter(path)(xipc)).parameters.values()
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY and p.name != "self"]
    by_keyword = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
    assert [*positional, *["*"] * bool(by_keyword), *by_keyword] == expected.split()


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        ("dev.alloc(-1)", ValueError, "nbytes"),
        ("dev.alloc(1 << 70)", ValueError, "nbytes"),
        ("dev.alloc(1.5)", TypeError, "float"),
        ("dev.alloc(True)", TypeError, "bool"),
        ("dev.alloc(8, 'vram')", ValueError, "virtual, device"),
        ("dev.alloc(8, max_nbytes=4)", ValueError, "max_nbytes"),
        ("dev.alloc(8, 'device', max_nbytes=16)", ValueError, "cannot grow"),
        ("dev.alloc(8, stream='main')", TypeError, "stream"),
        ("dev.alloc(8, stream=77)", ValueError, "77"),
        ("dev.alloc(8, stream=1 << 40)", ValueError, "not a stream"),
        ("dev.empty((2, -1), 'int8')", ValueError, "size"),
        ("dev.empty((1 << 40, 1 << 40), 'int8')", ValueError, "too large"),
        ("dev.empty([1] * 65, 'int8')", ValueError, "64 dimensions"),
        ("dev.empty(2, 'float31')", ValueError, "float31"),
        ("dev.empty(2, None)", TypeError, "None"),
        ("buf.write(b'x' * 65)", ValueError, "outside"),
        ("buf.write('text')", TypeError, "bytes-like"),
        ("buf.read(60, 5)", ValueError, "outside"),
        ("buf.read(65)", ValueError, "outside"),
        ("buf[::2]", ValueError, "step"),
        ("buf[0]", TypeError, "sliced"),
        ("buf.grow(8)", ValueError, "shrink"),
        ("buf[:8].grow(128)", ValueError, "slice"),
        ("buf.view(17, 'float32')", ValueError, "outside"),
        ("buf.view(2, 'float32', strides=(-4,))", ValueError, "outside"),
        ("buf.view(2, 'float32', strides=(1,))", ValueError, "count bytes"),
        ("buf.view(2, 'float32', strides=(4, 4))", ValueError, "length"),
        ("buf.view(2, 'float32', offset=2)", ValueError, "aligned"),
        ("dev.copy(buf, buf[:8])", ValueError, "64 bytes"),
        ("dev.copy(buf[:8], buf[4:12])", ValueError, "overlap"),
        ("dev.copy([buf], [])", ValueError, "1 destinations for 0"),
        ("dev.copy([buf], buf)", TypeError, "list of each"),
        ("dev.copy(buf.view(2, 'int32'), dev.empty(2, 'float32'))", ValueError, "int32"),
        ("dev.copy(buf.view(2, 'int8', 0, [2]), dev.empty(2, 'int8'))", ValueError, "contiguous"),
        ("dev.export({'a': [object()]})", TypeError, r"\['a'\]\[0\].*object"),
        ("dev.export(buf, name='')", ValueError, "1 to 255"),
        ("dev.export(buf, name='é' * 128)", ValueError, "not 256"),
        ("dev.export(buf, name='xipc:1:a')", ValueError, "marks a handle"),
        ("dev.export(buf, name=7)", TypeError, "str"),
        ("dev.export(buf, ttl=-1)", ValueError, "ttl"),
        ("dev.export(buf, copy='never')", TypeError, "copy"),
        ("dev.import_(None)", TypeError, "handle or a name"),
        ("dev.import_('a', timeout=float('nan'))", ValueError, "timeout"),
        ("dev.import_('a', framework='tensorflow')", ValueError, "torch, cupy"),
        ("dev.import_('a', on_lost=1)", TypeError, "callable"),
        ("dev.inspect('x')", TypeError, "not an array"),
        ("dev.signal(1 << 62)", ValueError, "initial"),
        ("dev.signal().wait(1, timeout='1')", TypeError, "seconds"),
        ("pickle.dumps(buf)", TypeError, "export it"),
    ],
)
def test_a_wrong_argument_names_its_cause(dev, call, error, cause):
    with pytest.raises(error, match=cause):
        eval(call, {"dev": dev, "buf": dev.alloc(64), "pickle": pickle})


def test_closed_objects_say_so_and_close_again_quietly(dev):
    uses = {dev.alloc(8): "ptr", dev.signal(): "value", dev.event(): "done", dev.stream(): "done"}
    for thing, attribute in uses.items():
        thing.close()
        thing.close()
        assert "closed" in repr(thing)
        with pytest.raises(xipc.ClosedError, match=type(thing).__name__):
            getattr(thing, attribute)


def test_buffers_take_any_bytes_like_object_and_may_be_empty(dev):
    buffer = dev.alloc(8)
    buffer.write(memoryview(b"a_b_c_d_")[::2])
    buffer.write(bytearray(b"e\0gh"), 4)
    assert buffer[-6:][:4].read() == b"cde\0"
    assert dev.import_(dev.export(dev.alloc(0))).read() == b""
