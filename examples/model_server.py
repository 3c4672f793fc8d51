"""An HTTP front end, and two workers that batch its requests.

Under load, a worker is killed, and then the queue's owner, which is started again.

It needs transformers. The model embeds sentences; an argument names another, or a folder.
"""

import asyncio
import json
import multiprocessing
import signal
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer, logging

import xipc

MODEL = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [f"Request {n} says " + "more and " * (n % 9) + "no more." for n in range(120)]


def load_model(place):
    torch.set_num_threads(1)
    logging.disable_progress_bar()  # a killed process would leave its semaphore behind
    return AutoModel.from_pretrained(MODEL).to(place).eval()


@torch.inference_mode()
def embed(model, sequences):
    ids = pad_sequence(sequences, batch_first=True)
    mask = pad_sequence([torch.ones_like(tokens) for tokens in sequences], batch_first=True)
    states = model(ids, mask).last_hidden_state * mask[..., None]
    return states.sum(1) / mask.sum(1, keepdim=True)


def owner():
    with xipc.open() as dev, dev.queue("embed", create=True, nbytes=16 << 20):
        signal.pause()


def worker(place):
    model = load_model(place)
    # It only reads its items, so it needs no copies.
    with xipc.open() as dev, dev.queue("embed", copy=False, reconnect=True) as q:
        while True:
            with q.get_many(8, framework="torch") as items:
                vectors = embed(model, [item.data for item in items])
                for item, vector in zip(items, vectors, strict=True):
                    item.reply(vector)


async def ask_a_worker(q, tokens):
    """A request fails if its queue's owner dies. An embedding can safely be asked for again."""
    while True:
        request = await q.request_async(tokens, timeout=60)
        with suppress(xipc.PeerLostError):
            return (await request.result_async(framework="torch", timeout=60)).data.tolist()


async def handle(q, tokenize, reader, writer):
    """Answers a POST of some text with its vector, as JSON."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    text = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    try:
        status, answer = "200 OK", await ask_a_worker(q, tokenize(text.decode()))
    except xipc.XipcError as error:
        status, answer = "503 Service Unavailable", str(error)
    writer.write(f"HTTP/1.0 {status}\r\n\r\n{json.dumps(answer)}".encode())
    writer.close()


def post(port, text):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}", text.encode(), timeout=120) as response:
        return json.load(response)


def start(target, *args):
    process = multiprocessing.get_context("forkserver").Process(target=target, args=args)
    process.daemon = True
    process.start()
    return process


async def until_busy(q, process):
    while not any(peer.pid == process.pid and peer.lag for peer in q.stats().peers):
        await asyncio.sleep(0.001)


async def make_trouble(q, first_owner, workers):
    await until_busy(q, workers[0])
    workers[0].kill()
    while any(peer.pid == workers[0].pid for peer in q.stats().peers):
        await asyncio.sleep(0.001)
    await until_busy(q, workers[1])
    redelivered = q.stats().redelivered
    first_owner.kill()
    await asyncio.to_thread(first_owner.join)
    start(owner)
    return redelivered


async def serve_under_load(q, tokenize, *processes):
    """The texts are posted again and again, until a whole round has begun after the trouble."""
    async with await asyncio.start_server(partial(handle, q, tokenize), "127.0.0.1") as server:
        loop, port = asyncio.get_running_loop(), server.sockets[0].getsockname()[1]
        ask = partial(loop.run_in_executor, ThreadPoolExecutor(16), post, port)
        trouble, answers, calm = asyncio.create_task(make_trouble(q, *processes)), [], False
        while not calm:
            calm = trouble.done()
            answers += zip(TEXTS, await asyncio.gather(*map(ask, TEXTS)), strict=True)
        return answers, trouble.result()


def main():
    multiprocessing.set_forkserver_preload(["torch", "transformers.modeling_utils"])
    first_owner = start(owner)
    with xipc.open() as dev, dev.queue("embed", timeout=120, reconnect=True) as q:
        place = "cpu" if dev.backend == "host" else "cuda"
        workers = [start(worker, place) for _ in range(2)]
        tokenizer, judge = AutoTokenizer.from_pretrained(MODEL), load_model(place)

        def tokenize(text):
            return torch.tensor(tokenizer.encode(text, truncation=True), device=place)

        answers, redelivered = asyncio.run(serve_under_load(q, tokenize, first_owner, workers))
    expected = {text: embed(judge, [tokenize(text)])[0].cpu() for text in TEXTS}
    wrong = sum(not torch.allclose(torch.tensor(got), expected[t], atol=1e-3) for t, got in answers)
    print(f"killed a worker, whose {redelivered} requests were redelivered, and the queue's owner")
    print(f"{len(answers)} answers, and {wrong} wrong")


if __name__ == "__main__":
    main()
