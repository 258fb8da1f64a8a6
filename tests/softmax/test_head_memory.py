"""The fused layer's temporary memory, as the CPU's compiler plans it."""

import jax
import pytest

import xentjax

TOKENS, WIDTH, CHUNK = 512, 64, 256


def temporaries(function, classes, dtype):
    cpu = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    shapes = [((TOKENS, WIDTH), dtype), ((WIDTH, classes), dtype), ((TOKENS,), "int32")]
    arguments = [jax.ShapeDtypeStruct(*shape, sharding=cpu) for shape in shapes]
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def loss(hidden, kernel, labels):
    return xentjax.linear_cross_entropy(hidden, kernel, labels, chunk_size=CHUNK, reduction="mean")


def forward_mode(hidden, kernel, labels):
    return jax.jvp(lambda h, k: loss(h, k, labels), (hidden, kernel), (hidden, kernel))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (jax.value_and_grad(loss, (0, 1)), "float32"),
        (jax.value_and_grad(loss, (0, 1)), "bfloat16"),
        (forward_mode, "float32"),
    ],
    ids=["float32", "bfloat16", "forward mode"],
)
def test_a_few_chunks_whatever_the_number_of_classes(function, dtype):
    classes = 50_257  # all logits would take 196 chunks, and a copy of the kernel 24
    chunk, hidden, bias_and_ids = 4 * TOKENS * CHUNK, 4 * TOKENS * WIDTH, 8 * classes
    assert temporaries(function, classes, dtype) < 5 * chunk + 3 * hidden + bias_and_ids
