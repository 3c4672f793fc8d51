"""The reference is made of docstrings, so each must be whole, and its example must run."""

import asyncio
import collections
import doctest
import inspect
import re
import select
from contextlib import suppress

import pytest
import torch

import xipc


def public_calls():
    modules = [xipc, *(getattr(xipc.integrations, name) for name in xipc.integrations.__all__)]
    for module in modules:
        for name in module.__all__:
            found, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(found):
                yield path, found
                continue
            for member, value in inspect.getmembers(found, inspect.isroutine):
                built_in = any(hasattr(base, member) for base in (str, list, Exception))
                if not member.startswith("_") and not (built_in and found is not xipc.Device):
                    yield f"{path}.{member}", value


CALLS = dict(public_calls())


def docstring(path):
    return inspect.getdoc(CALLS[path])


def test_every_call_explains_its_arguments_and_has_an_example():
    assert len(CALLS) > 90
    for path, call in CALLS.items():
        text = docstring(path)
        assert "Examples:\n    >>> " in text, path
        twin = docstring(path.removesuffix("_async"))
        expected = [name for name in inspect.signature(call).parameters if name != "self"]
        section = twin.partition("Args:\n")[2].split("\n\n")[0]
        assert re.findall(r"^    \**(\w+): ", section, re.MULTILINE) == expected, path


def run_example(dev, path, text):
    """With the names that docs/api.md lists."""
    names = {"xipc": xipc, "torch": torch, "asyncio": asyncio, "select": select, "dev": dev}
    names |= {"collections": collections}
    names |= {"model": torch.nn.Linear(2, 2), "engine": torch.nn.Linear(2, 2)}
    names |= {"tx": dev.sender("frames", 1 << 16, slots=8), "rx": dev.receiver("frames")}
    names |= {"pub": dev.publisher("policy"), "sub": dev.subscriber("policy")}
    names["q"], report = dev.queue("jobs", create=True, nbytes=1 << 16), []
    example = doctest.DocTestParser().get_doctest(text, names, path, None, 0)
    doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    with suppress(xipc.ClosedError):
        names["q"].poll()  # or else what an example has only put would be lost
    return "".join(report)


def run_examples(texts):
    reports = []
    for path, text in texts.items():
        with xipc.open() as dev:
            reports.append(run_example(dev, path, text))
    return "".join(reports)


@pytest.mark.timeout(600)
def test_every_example_runs_and_prints_what_it_says(spawn):
    peer = spawn(XIPC_BACKEND="host")
    peer.patience = 500
    assert peer.run(run_examples, {path: docstring(path) for path in CALLS}) == ""
