import jax
import pytest

from xentjax._softmax.schedules import gpu, table


@pytest.fixture(scope="module", params=["native", pytest.param("foreign", marks=pytest.mark.slow)])
def schedule(request):
    """Runs a test on this platform's schedules, and on the other platforms'."""
    if request.param == "native":
        yield
        return
    swap = {"cpu": "default", "default": "cpu"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "TABLE", [r._replace(platform=swap[r.platform]) for r in table.TABLE])
        # A GPU spreads a block over 32 threads. A CPU walks it alone, so it gets one share.
        patch.setattr(gpu, "_BLOCK", gpu._BLOCK // 32)
        jax.clear_caches()
        yield
    jax.clear_caches()
