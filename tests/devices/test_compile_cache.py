import pytest
import runs

COMPILE = """
import pathlib, sys, jax
from jaxft.devices import startup
if sys.argv[1] == "on a full disk":
    write = pathlib.Path.write_bytes
    def write_half(path, data):
        write(path, data[: len(data) // 2])
        raise OSError(28, "No space left on device")
    pathlib.Path.write_bytes = write_half
startup.start_jax(deterministic=False)
print(jax.jit(lambda x: x * 3)(2))
"""


@pytest.mark.slow
def test_an_entry_is_whole_or_absent_and_a_damaged_one_is_replaced(tmp_path):
    def warnings(how=""):
        ended = runs.python(COMPILE, how, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        assert ended.stdout.endswith("6\n"), ended.stderr
        return ended.stdout.removesuffix("6\n") + ended.stderr

    assert "No space left" in warnings("on a full disk") and not runs.contents(tmp_path)
    assert not warnings()
    (entry,) = tmp_path.glob("*-cache")
    data = entry.read_bytes()
    for damaged in (data[:50], data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]):
        entry.write_bytes(damaged)
        assert "is damaged, so it is compiled again" in warnings()
    assert not warnings()
