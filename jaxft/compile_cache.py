"""JAX's cache of compiled programs, made safe for a kill, a full disk and several hosts."""

import functools
from pathlib import Path

import jax
from jax._src import compilation_cache, lru_cache

from jaxft import cache, hosts, storage, terminal


class _WholeEntries(lru_cache.LRUCache):
    """JAX writes an entry in place and never again, so one that was cut short would stay damaged."""

    def put(self, key: str, value: bytes) -> None:
        if self.eviction_enabled or "://" in str(self.path):  # These hold a lock, or write whole files.
            super().put(key, value)
        else:
            storage.write_bytes(Path(self.path, key + lru_cache._CACHE_SUFFIX), value)


@functools.cache
def start() -> None:
    """Every host must call it, before it compiles a model.

    Only process 0 writes entries. With a folder to itself it would later skip a compilation that the others
    make, and on GPUs those tune the program together and so wait for it for ever.
    """
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    folder = jax.config.values["jax_compilation_cache_dir"] or str(cache.cache_folder("compiled"))
    jax.config.update("jax_enable_compilation_cache", False)
    if "://" not in folder and (strangers := hosts.processes_without(Path(folder))):
        terminal.say(
            f"Compiled programs are not kept, since process {strangers[0]} does not share {folder}. "
            "To keep them, set JAX_COMPILATION_CACHE_DIR to a shared folder or a gs:// path."
        )
    else:
        jax.config.update("jax_compilation_cache_dir", folder)
        jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.LRUCache = _WholeEntries  # type: ignore[misc]
    compilation_cache.reset_cache()
