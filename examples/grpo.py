"""A GRPO-style trainer that samples from a vLLM or SGLang server, and pushes its weights to it.

Start a server as in docs/engines.md, and then:

    python examples/grpo.py vllm http://127.0.0.1:8000 --model MODEL --checkpoint state.pt

For SGLang, put its admin key in ENGINE_KEY.
Kill it at any point and start it again: it goes on from its last step, and so does the server.
"""

import argparse
import json
import os
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import xipc

PROMPT, GROUP, LENGTH = "The best number is", 4, 8


def post(url, **body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=300) as response:
        return json.load(response)


def sample_vllm(server, prompt, seed):
    """A group of completions, each as its tokens and their log-probabilities."""
    options = {"n": GROUP, "max_tokens": LENGTH, "ignore_eos": True, "seed": seed, "logprobs": 0}
    answer = post(f"{server}/v1/completions", prompt=prompt, return_token_ids=True, **options)
    return [(each["token_ids"], each["logprobs"]["token_logprobs"]) for each in answer["choices"]]


def sample_sglang(server, prompt, seed):
    options = {"max_new_tokens": LENGTH, "ignore_eos": True, "temperature": 1.0}
    body = {"input_ids": [prompt] * GROUP, "sampling_params": options, "return_logprob": True}
    rows = (
        each["meta_info"]["output_token_logprobs"] for each in post(f"{server}/generate", **body)
    )
    return [([token for _, token, _ in row], [value for value, _, _ in row]) for row in rows]


def log_probabilities(model, prompt, completions):
    tokens = torch.tensor([prompt + each for each in completions], device=model.device)
    logits = model(tokens).logits[:, len(prompt) - 1 : -1].float()
    return logits.log_softmax(-1).gather(-1, tokens[:, len(prompt) :, None])[..., 0].cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("server")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--lock-step", action="store_true")
    args = parser.parse_args()
    push = getattr(xipc.integrations, args.engine).push
    sample = {"vllm": sample_vllm, "sglang": sample_sglang}[args.engine]

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimiser, first = torch.optim.SGD(model.parameters(), lr=2e-3), 0
    if args.checkpoint.exists():
        first, state = torch.load(args.checkpoint)
        model.load_state_dict(state)
    prompt = tokenizer(PROMPT).input_ids

    for step in range(first, args.steps):
        push(model, args.server, step, lock_step=args.lock_step, api_key=os.getenv("ENGINE_KEY"))
        completions, served = zip(*sample(args.server, prompt, step), strict=True)
        ours = log_probabilities(model, prompt, completions)
        gap = (ours - torch.tensor(served)).abs().max().item()

        # Short words are rewarded. Each completion is judged against the others of its group.
        rewards = torch.tensor([-float(len(tokenizer.decode(each))) for each in completions])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        (-(advantages[:, None] * ours).mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
        with torch.no_grad():
            moved = (log_probabilities(model, prompt, completions) - ours).abs().max().item()

        torch.save((step + 1, model.state_dict()), unfinished := f"{args.checkpoint}.new")
        os.replace(unfinished, args.checkpoint)
        print(
            f"step {step}: the server is off by {gap:.6f}, the step moves {moved:.6f}", flush=True
        )


if __name__ == "__main__":
    main()
