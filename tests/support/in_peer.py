"""Tests whose whole body runs in another process, such as one that has loaded a test driver."""

import functools
import importlib
import inspect
import os
import sys

import pytest


def runs_in(fixture, silent=False):
    """The test runs in the Peer that this fixture gives, and its `dev` is the Device there.

    Its other arguments travel by pickle. With `silent`, that process must print nothing.
    """

    def decorate(body):
        names = inspect.signature(body).parameters

        @functools.wraps(body)
        def test(**arguments):
            peer = arguments.pop(fixture)
            if "dev" in names:
                arguments["dev"] = peer.dev
            peer.run(_run_body, body.__module__, body.__name__, arguments)
            assert not (silent and peer.output())

        wanted = [fixture, *(name for name in names if name != "dev")]  # pytest supplies these
        keyword = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(n, keyword) for n in wanted])
        return test

    return decorate


def _run_body(module, name, arguments):
    if module not in sys.modules:  # a Config brings the import hook that makes asserts show values
        bare = ["-c", os.devnull, "--noconftest", "--disable-plugin-autoload", "--capture=no"]
        pytest.Config.fromdictargs({}, bare)
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)
