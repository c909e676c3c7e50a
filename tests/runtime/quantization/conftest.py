from functools import partial

import pytest

from runtime import quantization


@pytest.fixture(scope="module")
def quantize():
    """Starting a sandbox takes longer than quantizing a small model, so the tests of a file share one."""
    with quantization.Sandbox() as sandbox:
        yield partial(quantization.quantize, sandbox=sandbox)
