"""The pluggy hook, and loading the plugins that implement it."""

import importlib.metadata

import pluggy

from xipc.backend.errors import BackendUnavailableError
from xipc.backend.interface import Backend

hookimpl = pluggy.HookimplMarker("xipc")
_hookspec = pluggy.HookspecMarker("xipc")

_BUILT_IN = importlib.metadata.EntryPoint("host", "xipc.host", "xipc")


class _Hooks:
    @_hookspec(firstresult=True)
    def xipc_backend(self) -> Backend | None:
        """Return the plugin's backend, without loading its driver."""


def installed() -> dict[str, importlib.metadata.EntryPoint]:
    """The entry point of each backend, by name. Imports none of them."""
    found = {entry.name: entry for entry in importlib.metadata.entry_points(group="xipc")}
    return dict(sorted({**found, "host": _BUILT_IN}.items()))


def load(entry: importlib.metadata.EntryPoint) -> Backend:
    # A manager for each plugin, so that a broken one cannot hide the others.
    manager = pluggy.PluginManager("xipc")
    manager.add_hookspecs(_Hooks)
    try:
        plugin = entry.load()
        manager.register(plugin, entry.name)
        manager.check_pending()
        backend = manager.hook.xipc_backend()
    except Exception as error:
        raise BackendUnavailableError(
            f"its plugin {entry.value} failed to load ({type(error).__name__}: {error})"
        ) from error
    if not isinstance(backend, Backend):
        raise BackendUnavailableError(
            f"its plugin {entry.value} has no xipc_backend hook that returns a Backend"
        )
    return backend
