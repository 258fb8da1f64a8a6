import jax
import pytest

from xentjax._softmax import one_pass, statistics, two_pass


@pytest.fixture(scope="module", params=["native", "foreign"])
def schedule(request):
    """Runs a test on this platform's schedule, and on the other platforms'."""
    if request.param == "native":
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(statistics, "_CPU", one_pass)
        patch.setattr(statistics, "_ACCELERATOR", two_pass)
        # A GPU spreads a block over 32 threads. A CPU walks it alone, so it gets one share.
        patch.setattr(one_pass, "_BLOCK", one_pass._BLOCK // 32)
        jax.clear_caches()
        yield
    jax.clear_caches()
