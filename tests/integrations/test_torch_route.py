"""Unchanged `torch.multiprocessing` programs, after `install()`.

Each scenario runs in another process, on the GPU and on CPU tensors that `share_` has moved.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import xipc
from in_peer import runs_in
from tensors import describe, layouts_of
from xipc.contract.peer import DEADLINE
from xipc.contract.probes import MOMENT, eventually, held_stream, open_files
from xipc.integrations.parcels import parcels
from xipc.integrations.torch import install, ordering, reducers, share_, uninstall
from xipc.integrations.torch.places import block_under
from xipc.sync.stream import ref_of

context = multiprocessing.get_context("forkserver")


def set_up():
    context.set_forkserver_preload(["torch", "xipc", "pytest"])
    install()


@pytest.fixture(scope="module")
def programs(spawn_for_module):
    """By place."""

    @cache
    def start(place):
        peer = spawn_for_module("host" if place == "cpu" else "cuda")
        peer.run(set_up)
        return peer

    def program(place):
        assert start(place).run(abs, -7) == 7, "that is its late answer to an earlier test"
        return start(place)

    return program


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture
def program(programs, place):
    return programs(place)


def put_on(place, tensor):
    return share_(tensor.to(place))


def settled(value):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return value


def is_xipcs(tensor):
    return block_under(tensor.untyped_storage()) is not None


def serve(inbox, outbox):
    kept = {}
    for call, *args in iter(inbox.get, None):
        outbox.put(settled(call(kept, *args)))
        del args


class Worker:
    def __init__(self, start=context):
        self.inbox, self.outbox = start.Queue(), start.Queue()
        self.process = start.Process(target=serve, args=(self.inbox, self.outbox), daemon=True)
        self.process.start()

    def __call__(self, call, *args):
        self.inbox.put((call, *args))
        return self.outbox.get(timeout=DEADLINE)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.inbox.put(None)
        self.process.join(DEADLINE / 2)  # sooner than the test gives up on this process
        assert not self.process.is_alive(), "the worker did not exit"


def keep(kept, name, value):
    kept[name] = value


def forget(kept):
    kept.clear()


def echo(kept, value):
    return value


def look(kept, tree):
    more = {
        key: (type(t), t.requires_grad, t.storage_offset(), t.untyped_storage().nbytes())
        for key, t in tree.items()
    }
    return describe(tree), more, all(map(is_xipcs, tree.values()))


def add_one(tensor):
    assert is_xipcs(tensor)
    return settled(tensor.detach().add_(1).sum().item())


def watch(tensor):
    """Whether its memory has been let go."""
    ref = weakref.ref(tensor.untyped_storage())
    return lambda: ref() is None


@runs_in("program")
def test_a_tensor_keeps_its_class_layout_and_storage(place):
    tree = layouts_of(torch, lambda tensor: put_on(place, tensor))
    tree["needs-grad"] = tree["whole"].detach().requires_grad_()
    tree["integer"] = torch.nn.Parameter(put_on(place, torch.tensor(3)), requires_grad=False)
    tree["narrow"] = tree["uint8"].view(torch.uint4)
    tree["odd-stride"] = put_on(place, torch.rand(4)).as_strided((1, 4), (77, 1))
    with Worker(multiprocessing.get_context("spawn")) as worker:
        assert worker(look, tree) == (*look(None, tree)[:2], True)


def resolve(kept, tensors):
    return [tensor.resolve_conj().resolve_neg().tolist() for tensor in tensors]


@runs_in("program")
def test_lazy_signs_are_kept(place):
    conjugate = put_on(place, torch.tensor([1 + 2j])).conj()
    with Worker() as worker:
        assert worker(resolve, [conjugate, conjugate.imag]) == [[1 - 2j], [-2]]


def storages(kept):
    return len({tensor.untyped_storage()._cdata for tensor in kept.values()})


@runs_in("program")
def test_views_have_one_storage_across_messages_and_come_back_to_it(place):
    grid = put_on(place, torch.zeros(4, 4))
    with Worker() as worker:
        for name, view in enumerate([grid[1], grid, grid[:, 2], grid, grid[:0]]):
            worker(keep, name, view)
        assert worker(storages) == 1
        back = worker(echo, grid[2])
        assert back.data_ptr() == grid[2].data_ptr() and back.storage_offset() == 8
        assert back.is_cuda or back.untyped_storage() is grid.untyped_storage()


def with_a_pipe(connection):
    connection.send(add_one(connection.recv()))


@runs_in("program")
def test_every_road_shares_the_memory(place):
    tensor = put_on(place, torch.zeros(2))
    ours, theirs = context.Pipe()
    ours.send(tensor)
    for target, argument in ((add_one, tensor), (with_a_pipe, theirs)):
        (child := context.Process(target=target, args=[argument])).start()
        child.join(DEADLINE)
    assert ours.poll(DEADLINE) and ours.recv() == 4
    with context.Pool(1) as pool:
        assert pool.map_async(add_one, [tensor]).get(DEADLINE) == [6]
    with ProcessPoolExecutor(1, context) as pool:
        assert pool.submit(add_one, tensor).result(DEADLINE) == 8
    assert tensor.tolist() == [4, 4]


def train(kept, model):
    assert model[1].weight is model[0].weight and model[0].weight.grad is None
    model(torch.ones(2, device=model[0].weight.device)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return model[0].weight.tolist()


@runs_in("program")
def test_a_module_is_trained_in_place_with_its_ties_and_private_gradients(place):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).to(place)
    model[1].weight = weight = model[0].weight
    weight.grad, before = torch.zeros_like(weight), weight.tolist()
    with Worker() as worker:
        assert worker(train, share_(model)) == weight.tolist() != before
    assert not weight.grad.any()


@runs_in("program")
def test_what_is_no_leaf_is_refused_and_hooks_are_warned_of(place):
    leaf, (ours, theirs) = put_on(place, torch.ones(2)).requires_grad_(), context.Pipe()
    with pytest.raises(RuntimeError, match="non-leaf"):
        ours.send(leaf[:1])
    leaf.register_hook(print)
    with pytest.warns(UserWarning, match="hook"):
        ours.send(leaf)
    assert not theirs.recv()._backward_hooks


def densely(kept, tensors):
    return [t.shape if t.is_meta else t.to_dense().tolist() for t in tensors]


@runs_in("program")
def test_what_xipc_does_not_share_goes_by_pytorchs_route(place):
    plain = torch.ones(2)
    others = [torch.eye(2, device=place).to_sparse(), torch.ones(0, device=place)]
    others += [torch.ones(3, device="meta"), plain]
    with Worker() as worker:
        assert worker(densely, others) == densely(None, others)
    assert plain.is_shared()


@runs_in("program")
def test_a_sent_tensor_lasts_until_its_receiver_drops_it(place):
    tensor = put_on(place, torch.ones(3))
    freed = watch(tensor)
    with Worker() as worker:
        worker(keep, "it", tensor[1:])
        del tensor
        time.sleep(4 * MOMENT)
        assert not freed()
        worker(forget)
        eventually(freed, "the tensor to be freed")


@runs_in("program")
def test_a_dead_consumer_leaks_neither_what_it_held_nor_what_it_left_unread(place):
    held, unread = put_on(place, torch.ones(3)), put_on(place, torch.ones(3))
    checks, worker = [watch(held), watch(unread)], Worker()
    worker(keep, "it", held)
    os.kill(worker.process.pid, signal.SIGSTOP)
    worker.inbox.put((keep, "too", unread))
    del held, unread
    worker.process.kill()
    worker.process.join(DEADLINE)
    eventually(checks[0], "what it held to be freed")
    assert not checks[1]()  # another consumer could still take it
    worker.inbox.close()
    eventually(checks[1], "what it left to be freed")


@contextmanager
def short_ttl():
    ledger = parcels()
    eventually(lambda: not ledger._watching, "earlier pickles to be loaded")
    with mock.patch.dict(os.environ, XIPC_PICKLE_TTL="0.1"):
        yield


@runs_in("program")
def test_a_pickle_expires_only_once_it_has_left_its_pipe(place):
    ours, theirs = context.Pipe(duplex=False)[::-1]
    tensors = [put_on(place, torch.full([2], n)) for n in range(3)]
    checks = list(map(watch, tensors))
    with short_ttl():
        while tensors:
            ours.send(tensors.pop(0))
        theirs.recv_bytes()  # as a consumer that dies before it has unpickled this
        assert theirs.recv().tolist() == [1, 1]
        eventually(checks[0], "the lost one to be freed")
        ours.close()
        time.sleep(1)
        assert theirs.recv().tolist() == [2, 2]
    assert theirs.poll(DEADLINE)
    with pytest.raises(EOFError):
        theirs.recv()


class Fatal:
    def __reduce__(self):
        return os._exit, (1,)


@runs_in("program")
def test_arguments_of_a_child_that_dies_and_pickles_that_fail_are_freed(place):
    argument, spoilt = put_on(place, torch.ones(3)), put_on(place, torch.ones(3))
    checks, (ours, theirs) = [watch(argument), watch(spoilt)], context.Pipe()
    with short_ttl():
        (child := context.Process(target=print, args=[Fatal(), argument])).start()
        child.join(DEADLINE)
        with pytest.raises(TypeError):
            ours.send([spoilt, threading.Lock()])
        ours.send("next")
        del argument, spoilt
        gc.collect()
        eventually(lambda: all(freed() for freed in checks), "both to be freed")
    assert theirs.recv() == "next"


def produce_and_exit(queue, place):
    queue.put(put_on(place, torch.ones(2)))


@runs_in("program")
def test_a_sender_that_has_exited_is_an_error_and_its_exit_was_not_held_up(place):
    queue = context.Queue()
    (child := context.Process(target=produce_and_exit, args=(queue, place))).start()
    eventually(lambda: not queue.empty(), "the item", DEADLINE)
    child.join(4)
    assert child.exitcode == 0
    with pytest.raises(xipc.PeerLostError, match="Keep the sender running"):
        queue.get(timeout=DEADLINE)


def produce_and_wait(queue, place, taken):
    queue.put(put_on(place, torch.ones(2)))
    taken.wait(DEADLINE)


@runs_in("program")
def test_a_sender_exits_cleanly_while_its_tensor_is_held(place):
    queue, taken = context.Queue(), context.Event()
    (child := context.Process(target=produce_and_wait, args=(queue, place, taken))).start()
    held = queue.get(timeout=DEADLINE)
    assert is_xipcs(held) and held.tolist() == [1, 1]
    taken.set()
    child.join(DEADLINE)
    assert child.exitcode == 0


@runs_in("program")
def test_a_process_takes_its_own_tensors_back_empty_ones_too(place):
    queue = context.Queue()
    for dtype in (torch.float32, torch.int64):
        for sent in (
            torch.ones(0, dtype=dtype, device=place),
            put_on(place, torch.ones(2).to(dtype)),
        ):
            queue.put(sent)
            got = queue.get(timeout=DEADLINE)
            assert (got.dtype, got.device, got.tolist()) == (dtype, sent.device, sent.tolist())
        assert sent.is_shared() and got.is_shared() and got.data_ptr() == sent.data_ptr()


def add_up(inbox, outbox, count):
    outbox.put(sum(total(inbox.get(timeout=DEADLINE)) for _ in range(count)))


@runs_in("program")
def test_a_queue_of_one_keeps_moving_while_its_sender_collects_garbage(place):
    count, inbox, outbox = 100, context.Queue(1), context.Queue()
    (child := context.Process(target=add_up, args=(inbox, outbox, count))).start()
    for n in range(count):
        inbox.put(put_on(place, torch.full([1], n)), timeout=DEADLINE)
        gc.collect(0)
        if place == "cuda":
            torch.cuda.ipc_collect(), torch.cuda.empty_cache()
    assert outbox.get(timeout=DEADLINE) == sum(range(count))
    child.join(DEADLINE)


def outcome(call):
    try:
        return call().tolist()
    except (RuntimeError, xipc.BackendUnavailableError) as error:
        return "refused" if "fork" in str(error) else repr(error)


def try_the_place(place, inbox, outbox):
    made = outcome(lambda: torch.ones(1, device=place))
    outbox.put((made, outcome(lambda: inbox.get(timeout=DEADLINE))))


@runs_in("program")
def test_a_forked_child_is_refused_the_gpu_and_still_uses_queues(place):
    tensor, fork = put_on(place, torch.ones(1)), multiprocessing.get_context("fork")
    inbox, outbox = fork.Queue(), fork.Queue()
    (child := fork.Process(target=try_the_place, args=(place, inbox, outbox))).start()
    inbox.put(tensor)
    assert outbox.get(timeout=DEADLINE) == ("refused" if place == "cuda" else [1],) * 2
    child.join(DEADLINE)
    assert child.exitcode == 0
    loader = DataLoader(range(4), 2, num_workers=1, timeout=DEADLINE, multiprocessing_context=fork)
    assert [batch.to(place).tolist() for batch in loader] == [[0, 1], [2, 3]]


def relay(inbox, outbox, count, done):
    for _ in range(count):
        outbox.put(inbox.get(timeout=DEADLINE))
    done.wait(DEADLINE)


@runs_in("program")
def test_many_tensors_pass_through_a_middle_process_and_leave_nothing(place):
    count, first, second, done = 300, context.Queue(), context.Queue(), context.Event()
    (child := context.Process(target=relay, args=(first, second, 1 + count, done))).start()
    first.put(put_on(place, torch.ones(1)))  # so that the driver has opened its own files
    second.get(timeout=DEADLINE)
    checks, files = [], open_files()
    for n in range(count):
        tensor = put_on(place, torch.full([5], n, dtype=[torch.int16, float][n % 2]))
        first.put(tensor)
        checks.append(watch(tensor))
        del tensor
    assert [second.get(timeout=DEADLINE)[0].item() for _ in checks] == list(range(count))
    done.set()
    child.join(DEADLINE)
    eventually(lambda: all(freed() for freed in checks), "all to be freed")
    eventually(lambda: open_files() < files + 20, "their files to be closed")


class Numbers(Dataset):
    def __init__(self, place):
        self.place, self.made = place, []

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.made.append(watch(tensor := put_on(self.place, torch.full([4], index))))
        return tensor, sum(not freed() for freed in self.made)


@runs_in("program")
def test_a_data_loader_that_is_abandoned_ends_its_workers_at_once(place):
    batches = iter(DataLoader(Numbers(place), None, num_workers=2, multiprocessing_context=context))
    for index in range(3):
        tensor, _ = next(batches)
        assert is_xipcs(tensor) and tensor.tolist() == [index] * 4
    workers = batches._workers
    del batches, tensor
    # It would have terminated any that had not exited after 5 s.
    assert [worker.exitcode for worker in workers] == [0, 0]


@runs_in("program")
def test_persistent_workers_do_not_pile_up_undelivered_batches(place):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": context}
    loader = DataLoader(Numbers(place), None, prefetch_factor=4, **options)
    for _ in range(8):
        alive = next(iter(loader))[1]
        time.sleep(MOMENT)
    assert alive <= 10  # of about 36


@contextmanager
def late_writer(place, tensor):
    """Inside, the current stream is not the default, and has yet to fill the tensor with 7."""
    if place == "cuda":
        tensor.fill_(0), torch.cuda._sleep(1), torch.cuda.synchronize()  # loads the kernels
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000_000)
            tensor.fill_(7)
            yield
        return
    with xipc.open("host") as dev:
        stream, gate = held_stream(dev)
        dev.copy(tensor, torch.full_like(tensor, 7), stream)
        # As if it were a framework's kernel, of which xipc knows nothing.
        for user in block_under(tensor.untyped_storage()).users:
            user().copies = None
            user().lifetime.streams.clear()
        with mock.patch.object(ordering, "callers_stream", lambda: ref_of(stream)):
            yield
        time.sleep(MOMENT)
        gate.set(1)
        stream.synchronize(DEADLINE)


def total(tensor):
    return tensor.sum().item()


def total_of(kept, tensor):
    return total(tensor)


@runs_in("program")
def test_the_callers_stream_comes_first_though_another_thread_pickles(place):
    with Worker() as worker, context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        warm = put_on(place, torch.zeros(2))
        worker(total_of, warm), pool.apply(total, [warm]), executor.submit(total, warm).result()
        with late_writer(place, tensor := put_on(place, torch.zeros(2))):
            worker.inbox.put((total_of, tensor))
            applied = pool.apply_async(func=total, args=[tensor])
            mapped, submitted = pool.imap(total, [tensor]), executor.submit(total, tensor)
        results = worker.outbox.get(timeout=DEADLINE), applied.get(DEADLINE), mapped.next(DEADLINE)
        assert (*results, submitted.result(DEADLINE)) == (14,) * 4


def read_late_on_a_side_stream(kept):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        kept["copy"] = torch.zeros_like(kept["it"])
        torch.cuda._sleep(1_000_000_000)
        kept["copy"].copy_(kept.pop("it"))


def total_kept(kept):
    return total(kept["copy"])


def reuse_memory_early():
    with Worker() as worker:
        tensor = torch.ones(1 << 22, device="cuda")
        freed, address = watch(tensor), tensor.data_ptr()
        worker(keep, "it", tensor)
        del tensor
        worker.inbox.put((read_late_on_a_side_stream,))
        eventually(freed, "the tensor to be freed")
        assert settled(torch.zeros(1 << 22, device="cuda")).data_ptr() == address
        worker.outbox.get(timeout=DEADLINE)
        assert worker(total_kept) == 1 << 22


@pytest.mark.gpu
def test_memory_outlasts_the_stream_on_which_its_receiver_drops_it(programs):
    programs("cuda").run(reuse_memory_early)


def add_one_to(kept, tensor):
    return add_one(tensor)


def share_from_this_allocator():
    install()
    tensor = share_(torch.zeros(12 << 20, device="cuda", dtype=torch.int32))
    with Worker() as worker:
        assert worker(add_one_to, tensor) == 12 << 20 == total(tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators_are_shared(spawn, setting):
    spawn("cuda", PYTORCH_CUDA_ALLOC_CONF=setting).run(share_from_this_allocator)


def is_installed(kept=None):
    reducer = ForkingPickler._extra_reducers[torch.Tensor]
    return getattr(reducer, "func", None) is reducers._reduce_tensor


def install_and_uninstall():
    uninstall()
    original = torch.multiprocessing.reductions.reduce_tensor, multiprocessing.queues.Queue.put
    for change, expected in ((install, True), (install, True), (uninstall, False)):
        change()
        with Worker() as worker:
            assert worker(is_installed) is is_installed() is expected
        assert torch.multiprocessing.reductions.reduce_tensor is original[0]
    assert multiprocessing.queues.Queue.put is original[1]
    install()


def test_children_inherit_install_and_uninstall_undoes_it(programs):
    programs("cpu").run(install_and_uninstall)


@runs_in("peer")
def test_a_cpu_tensor_stays_in_xipcs_memory_even_without_install(dev):
    array = dev.empty(4, "float32")
    tensor, (ours, theirs) = torch.from_dlpack(array).zero_(), context.Pipe()
    ours.send(tensor[1:])
    child = multiprocessing.get_context("spawn").Process(target=with_a_pipe, args=[theirs])
    child.start()
    child.join(DEADLINE)
    assert tensor.data_ptr() == array.ptr
    assert torch.from_dlpack(array).tolist() == [0, 1, 1, 1]


@runs_in("peer")
def test_without_install_a_read_only_tensor_is_queued_as_a_writable_copy(dev):
    tensor = dev.import_(dev.export(torch.ones(2), readonly=True, copy=True), "torch")
    address, (ours, theirs) = tensor.data_ptr(), context.Pipe()
    ours.send(tensor)
    assert theirs.recv().add_(1).tolist() == [2, 2]
    assert (tensor.tolist(), tensor.data_ptr()) == ([1, 1], address)


@runs_in("peer")
def test_without_install_share_memory_leaves_an_import_where_it_is(dev):
    source = torch.from_dlpack(dev.empty(2, "float32")).zero_()
    imports = [dev.import_(dev.export(source, readonly=ro), "torch") for ro in (False, True)]
    module = torch.nn.ParameterList(torch.nn.Parameter(each, False) for each in imports)
    assert all(each.share_memory_().is_shared() for each in imports)
    module.share_memory()
    source.fill_(3)
    assert [each.tolist() for each in (*imports, *module)] == [[3, 3]] * 4


def pass_versions_on(queue, place, count, installed):
    install() if installed else uninstall()
    with xipc.open("host" if place == "cpu" else "cuda") as dev:
        pub, sub = dev.publisher("weights", snapshots=1), dev.subscriber("weights")
        for number in range(3):
            pub.publish({"w": torch.full([count], float(number), device=place)}, timeout=DEADLINE)
            assert sub.poll(DEADLINE)
            with sub.latest("torch", DEADLINE) as snapshot:
                queue.put(snapshot.weights["w"][1:])


@pytest.mark.parametrize("installed", [False, True])
@runs_in("program")
def test_a_snapshots_tensor_outlasts_the_process_that_queued_it(place, installed):
    for count in (4, 1 << 16):
        args = (queue := context.Queue()), place, count, installed
        (middle := context.Process(target=pass_versions_on, args=args)).start()
        if place == "cpu" and count == 4:  # these lie in the pipe
            middle.join(DEADLINE)
        tensors = [queue.get(timeout=DEADLINE)]
        middle.join(0.5 + MOMENT)  # for other tensors, it would wait no longer
        tensors += [queue.get(timeout=DEADLINE) for _ in range(2)]
        middle.join(DEADLINE)
        assert middle.exitcode == 0
        assert [tensor.mul_(2).tolist() for tensor in tensors] == [
            [2 * number] * (count - 1) for number in range(3)
        ]


def share_again(kept, tensor):
    return tensor.is_shared(), tensor.share_memory_().add_(1).tolist()


@runs_in("program")
def test_a_second_share_memory_leaves_it_shared(place):
    tensor = put_on(place, torch.zeros(1)).share_memory_()
    with Worker() as worker:
        assert worker(share_again, tensor) == (True, [1]) == (tensor.is_shared(), tensor.tolist())


@runs_in("program")
def test_a_closed_end_with_an_unread_tensor_still_breaks_the_pipe(place):
    ours, theirs = context.Pipe()
    ours.send(put_on(place, torch.zeros(1)))
    ours.close()
    with pytest.raises(ConnectionError):
        theirs.send_bytes(bytes(4 << 20))
    assert theirs.recv().tolist() == [0]


@runs_in("program")
def test_a_messages_tensor_is_queued_as_a_copy_since_its_slot_is_reused(place):
    ours, theirs = context.Pipe()
    with xipc.open("host" if place == "cpu" else "cuda") as dev:
        tx, rx = dev.sender("slots", 256, slots=2), dev.receiver("slots")
        for number in range(3):
            tx.send(torch.full([2], number, device=place))
            with rx.recv("torch", DEADLINE) as message:
                address = message.data.data_ptr()
                ours.send(message.data)
                assert message.data.data_ptr() == address
        assert [theirs.recv()[0].item() for _ in range(3)] == [0, 1, 2]


def test_share_moves_a_module_in_place_with_its_views(dev, peer):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    weight, before = model[0].weight, describe(model.state_dict())
    row = weight.detach()[1]
    with pytest.raises(xipc.NotExportableError):
        dev.export(model.state_dict())
    assert share_(model) is model and model[0].weight is weight and weight.requires_grad
    assert describe(model.state_dict()) == before
    address = weight.data_ptr()
    assert share_(weight).data_ptr() == address
    peer.dev.import_(dev.export(model.state_dict()), "torch")["0.weight"].fill_(5)
    assert weight.eq(5).all()
    if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        assert row.eq(5).all()


@runs_in("peer")
def test_a_forked_child_shares_what_was_moved():
    tensor = share_(torch.zeros(2))
    (child := multiprocessing.get_context("fork").Process(target=tensor.add_, args=[3])).start()
    child.join(DEADLINE)
    assert tensor.tolist() == [3, 3]


@pytest.mark.parametrize("wrong", [[torch.ones(1)], torch.eye(2).to_sparse()])
def test_share_refuses_other_things(wrong):
    with pytest.raises(TypeError, match=r"expected a tensor|only dense"):
        share_(wrong)


def test_no_framework_is_loaded_until_it_is_used(python):
    program = (
        "import sys, xipc; [getattr(xipc.integrations, name) for name in xipc.integrations.__all__]"
        "; print({'torch', 'ray', 'transformers'} & sys.modules.keys())"
    )
    assert python("-c", program).stdout == "set()\n"
