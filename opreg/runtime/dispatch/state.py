"""What all of a process's operators share: the catalog, the config in force, and what has served."""

import contextvars
import os
import threading

from opreg.config.policy import Policy, Scope, Settings
from opreg.core.forks import delaying_forks
from opreg.core.spec import OpSpec
from opreg.runtime.backends.catalog import Catalog, CatalogEditor
from opreg.runtime.backends.selection import Explanation, Selector
from opreg.runtime.dispatch.fastpath import Memory


class State:
    def __init__(self) -> None:
        self.editor = CatalogEditor(on_change=self.forget)
        self.scope = contextvars.ContextVar("opreg.use", default=Scope())  # noqa: B039, the shared root
        self.served: dict[tuple[str | None, ...], Explanation] = {}
        self._memories: list[Memory] = []
        self._settings: Settings | None = None
        self._reading = threading.Lock()

    @property
    def catalog(self) -> Catalog:
        return self.editor.catalog

    @delaying_forks()
    def configure(self, path_or_name: str | os.PathLike[str] | None) -> None:
        settings = Settings(path_or_name, self.catalog.names)
        with self._reading:
            self._settings = settings
        self.forget()

    @delaying_forks()
    def policy(self) -> Policy:
        self.editor.discover()  # before the lock, since a plugin may ask for the policy while it is imported
        with self._reading:
            # Not before the first call, so that the config may name a script's own backend.
            if self._settings is None:
                self._settings = Settings(None, self.catalog.names)
            return self._settings.policy(self.scope.get())

    def selector(self, spec: OpSpec, backend: str | None = None, variant: str | None = None) -> Selector:
        return Selector(self.catalog, self.editor.mark_failed, spec, backend, variant)

    def new_memory(self) -> Memory:
        self._memories.append(memory := Memory())
        return memory

    def forget(self) -> None:
        """Make every operator choose anew."""
        for memory in list(self._memories):
            memory.forget()


state = State()
