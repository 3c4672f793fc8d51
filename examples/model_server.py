"""An HTTP front end, and two workers that batch its requests. One of them is killed under load.

It needs transformers. The model embeds sentences; an argument names another, or a folder.
"""

import asyncio
import json
import multiprocessing
import sys
import urllib.request
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

import xipc

MODEL = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [f"Request {n} says " + "more and " * (n % 9) + "no more." for n in range(120)]


def load_model(place):
    torch.set_num_threads(1)
    return AutoModel.from_pretrained(MODEL).to(place).eval()


@torch.inference_mode()
def embed(model, sequences):
    ids = pad_sequence(sequences, batch_first=True)
    mask = pad_sequence([torch.ones_like(tokens) for tokens in sequences], batch_first=True)
    states = model(ids, mask).last_hidden_state * mask[..., None]
    return states.sum(1) / mask.sum(1, keepdim=True)


def worker(q, place):
    model = load_model(place)
    try:
        while True:
            with q.get_many(8, framework="torch") as items:
                vectors = embed(model, [item.data for item in items])
                for item, vector in zip(items, vectors, strict=True):
                    item.reply(vector)
    except xipc.EndOfStreamError:
        q.close()


async def handle(q, tokenize, reader, writer):
    """Answers a POST of some text with its vector, as JSON."""
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    text = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    try:
        request = await q.request_async(tokenize(text.decode()), timeout=60)
        with await request.result_async(framework="torch", timeout=60) as reply:
            status, answer = "200 OK", reply.data.tolist()
    except xipc.XipcError as error:
        status, answer = "503 Service Unavailable", str(error)
    writer.write(f"HTTP/1.0 {status}\r\n\r\n{json.dumps(answer)}".encode())
    writer.close()


def post(port, text):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}", text.encode(), timeout=120) as response:
        return json.load(response)


async def kill_when_busy(q, process):
    while not any(peer.pid == process.pid and peer.lag for peer in q.stats().peers):
        await asyncio.sleep(0.001)
    process.kill()


async def serve_under_load(q, tokenize, victim):
    """The texts are posted again and again, until a round has ended after the kill."""
    async with await asyncio.start_server(partial(handle, q, tokenize), "127.0.0.1") as server:
        ask = partial(asyncio.to_thread, post, server.sockets[0].getsockname()[1])
        killing, answers = asyncio.create_task(kill_when_busy(q, victim)), []
        while not killing.done():
            answers += zip(TEXTS, await asyncio.gather(*map(ask, TEXTS)), strict=True)
        return answers


def main():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "transformers.modeling_utils"])
    # The workers only read their items, so they need no copies.
    with xipc.open() as dev, dev.queue("embed", create=True, nbytes=16 << 20, copy=False) as q:
        place = "cpu" if dev.backend == "host" else "cuda"
        workers = [context.Process(target=worker, args=(q, place), daemon=True) for _ in range(2)]
        for process in workers:
            process.start()
        tokenizer, judge = AutoTokenizer.from_pretrained(MODEL), load_model(place)

        def tokenize(text):
            return torch.tensor(tokenizer.encode(text, truncation=True), device=place)

        answers = asyncio.run(serve_under_load(q, tokenize, workers[0]))
        redelivered = q.stats().redelivered
    workers[1].join(60)
    expected = {text: embed(judge, [tokenize(text)])[0].cpu() for text in TEXTS}
    wrong = sum(not torch.allclose(torch.tensor(got), expected[t], atol=1e-3) for t, got in answers)
    print(f"{len(answers)} answers, {redelivered} redelivered after the kill, and {wrong} wrong")


if __name__ == "__main__":
    main()
