"""Every loss gives the one-device result on a mesh, and never gathers the logits."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xentjax
from tests.losses import reference
from tests.losses.family import LOSSES, batch
from tests.losses.layers import BY_CLASSES, IN_STEPS, assert_matches, layer, mesh_of, put, unfused
from tests.marks import slow_but

OPTIONS = {"ignore_index": 3, "label_smoothing": 0.1, "z_loss": 0.01, "reduction": "mean"}


def run_without_gathering(function, *arguments, **jit_options):
    compiled = jax.jit(function, **jit_options).lower(*arguments).compile()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    return compiled(*arguments)


def problem(shape):
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, np.float32), rng.integers(0, shape[-1], shape[:-1], np.int32)


# Explicit axes are made Auto inside a loss, so they try both.
ON_A_MESH = [(name, AxisType.Explicit) for name in LOSSES]
ON_A_MESH += [(name, AxisType.Auto) for name in ("kl_divergence", "dice_loss")]


@pytest.mark.parametrize(("name", "kind"), slow_but(ON_A_MESH[:1], ON_A_MESH))
def test_every_loss_under_jit(name, kind):
    mesh, (logits, labels, where) = mesh_of(kind), batch((4, 6, 12))

    def both(logits, labels, where):
        loss = functools.partial(LOSSES[name], labels=labels, where=where)
        return loss(logits), jax.value_and_grad(lambda x: loss(x, reduction="mean"))(logits)

    sharded = (
        put(mesh, logits, "data", None, "model"),
        put(mesh, labels, "data"),
        put(mesh, where, "data"),
    )
    with jax.set_mesh(mesh):
        actual = jax.jit(both)(*sharded)
    assert_matches(actual, jax.jit(both)(logits, labels, where))


@pytest.mark.parametrize("name", slow_but(["cross_entropy"], LOSSES))
def test_every_loss_inside_shard_map(name):
    mesh, arrays = mesh_of(AxisType.Auto), batch((4, 6, 12))
    loss = functools.partial(LOSSES[name], reduction="sum")
    mapped = jax.shard_map(
        lambda *a: jax.lax.psum(loss(*a), "data"), mesh=mesh, in_specs=P("data"), out_specs=P()
    )
    assert_matches(
        jax.jit(jax.value_and_grad(mapped))(*arrays), jax.jit(jax.value_and_grad(loss))(*arrays)
    )


@pytest.mark.parametrize(
    "name", slow_but(["cross_entropy"], ["cross_entropy", "kl_divergence", "dice_loss"])
)
def test_the_same_logits_on_each_device_with_other_labels(name):
    logits, labels, where = batch((4, 6, 12))
    loss = functools.partial(LOSSES[name], reduction="sum")
    mapped = jax.shard_map(
        lambda *a: jax.lax.psum(loss(*a), "data"),
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P(), P("data"), P()),
        out_specs=P(),
    )
    expected = jax.jit(
        jax.value_and_grad(
            lambda x: loss(jnp.tile(x, (2, 1, 1)), labels, np.tile(where[:2], (2, 1)))
        )
    )
    assert_matches(
        jax.jit(jax.value_and_grad(mapped))(logits[:2], labels, where[:2]), expected(logits[:2])
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "class_spec"),
    [
        *((name, "model") for name in ("cross_entropy", "dice_loss", "binary_cross_entropy")),
        ("linear", "model"),
        ("cross_entropy", None),
    ],
)
def test_shard_map_over_some_axes_of_an_explicit_mesh(name, class_spec):
    mesh, (logits, labels, where) = mesh_of(AxisType.Explicit), batch((4, 6, 12))

    def loss(x, y, where):
        if name == "linear":
            return xentjax.linear_cross_entropy(x, jnp.eye(12), y, where=where, reduction="sum")
        return LOSSES[name](x, y, where, reduction="sum")

    expected = jax.jit(jax.value_and_grad(loss))(logits, labels, where)
    sharded = (
        put(mesh, logits, "data", None, class_spec),
        put(mesh, labels, "data"),
        put(mesh, where, "data"),
    )
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(
            lambda *a: jax.lax.psum(loss(*a), "data"),
            axis_names={"data"},
            in_specs=P("data"),
            out_specs=P(),
        )
        assert_matches(jax.jit(jax.value_and_grad(mapped))(*sharded), expected)


@pytest.mark.parametrize(
    ("kind", "axis", "classes"),
    [
        (AxisType.Auto, 2, 4 * 301),
        pytest.param(AxisType.Explicit, 1, 4 * 35, marks=pytest.mark.slow),
    ],
)
def test_sharded_classes_and_batch_are_not_gathered(schedule, kind, axis, classes):
    mesh, (logits, labels) = mesh_of(kind), problem((4, 3, classes))
    class_weights = np.linspace(1, 2, classes, dtype=np.float32)
    spec = ["data", None, None]
    spec[axis] = "model"
    loss, gradient = run_without_gathering(
        jax.value_and_grad(
            lambda x, y: xentjax.cross_entropy(
                x, y, axis=axis, class_weights=class_weights, **OPTIONS
            )
        ),
        put(mesh, np.moveaxis(logits, -1, axis), *spec),
        put(mesh, labels, "data"),
    )
    assert gradient.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), 3)
    expected = reference.with_options(logits, labels, class_weights=class_weights, **OPTIONS)
    assert_matches((loss, np.moveaxis(np.asarray(gradient), axis, -1)), expected)


@pytest.mark.parametrize(
    ("shape", "spec"), [((4, 2048), P("data", "model")), ((2**15, 3), P(("data", "model")))]
)
def test_in_shardings_hide_the_mesh(shape, spec, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 8)  # as if these were the default devices
    mesh, (logits, labels) = mesh_of(AxisType.Auto), problem(shape)
    actual = run_without_gathering(
        jax.value_and_grad(lambda x, y: xentjax.cross_entropy(x, y, reduction="mean")),
        logits,
        labels,
        in_shardings=(NamedSharding(mesh, spec), NamedSharding(mesh, P(spec[0]))),
    )
    assert_matches(actual, reference.with_options(logits, labels, reduction="mean"))


@pytest.mark.parametrize(
    ("kind", "limit"),
    slow_but(
        [(AxisType.Auto, IN_STEPS)],
        [(AxisType.Auto, IN_STEPS), (AxisType.Auto, BY_CLASSES), (AxisType.Explicit, None)],
    ),
)
def test_a_sharded_kernel_is_not_gathered(kind, limit, plans, exact_matmuls):
    mesh, (arrays, labels) = mesh_of(kind), layer((40,), classes=200)

    def loss(arrays, labels):
        return xentjax.linear_cross_entropy(
            *arrays[:2], labels, bias=arrays[2], memory_limit=limit, **OPTIONS
        )

    sharded = [
        put(mesh, arrays[0], "data"),
        put(mesh, arrays[1], None, "model"),
        put(mesh, arrays[2], "model"),
    ]
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        actual = run_without_gathering(jax.value_and_grad(loss), sharded, put(mesh, labels, "data"))
    assert_matches(actual, unfused(arrays, labels, **OPTIONS))


@pytest.mark.parametrize("check_vma", slow_but([True], [True, False]))
@pytest.mark.parametrize("limit", slow_but([None], [None, IN_STEPS, BY_CLASSES]))
def test_class_axis_name(limit, check_vma, plans, exact_matmuls):
    arrays, labels = layer((4, 5), classes=4 * 23)
    class_weights, class_mask = np.linspace(1, 2, 92, dtype=np.float32), np.arange(92) >= 23
    labels = np.maximum(labels, 23)  # so one device holds dropped classes alone

    @functools.partial(
        jax.shard_map,
        mesh=mesh_of(AxisType.Auto),
        in_specs=([P("data"), P(None, "model"), P("model")], P("data"), P("model"), P("model")),
        out_specs=P(),
        check_vma=check_vma,
    )
    def loss(arrays, labels, class_weights, class_mask):
        (hidden, kernel, bias), options = (
            arrays,
            OPTIONS | {"reduction": "sum", "class_axis_name": "model"},
        )
        options |= {"class_weights": class_weights, "class_mask": class_mask}
        if limit:
            local = xentjax.linear_cross_entropy(
                hidden, kernel, labels, bias=bias, memory_limit=limit, **options
            )
        else:
            local = xentjax.cross_entropy(hidden @ kernel + bias, labels, **options)
        return jax.lax.psum(local, "data")

    actual = run_without_gathering(
        jax.value_and_grad(loss), arrays, labels, class_weights, class_mask
    )
    options = OPTIONS | {
        "reduction": "sum",
        "class_weights": class_weights,
        "class_mask": class_mask,
    }
    assert_matches(actual, unfused(arrays, labels, **options))


@pytest.mark.parametrize("kind", slow_but([AxisType.Explicit], [AxisType.Auto, AxisType.Explicit]))
def test_helpers_on_a_mesh(kind):
    mesh, labels = mesh_of(kind), np.arange(8) % 3
    total = xentjax.total_weight(put(mesh, labels, "data"), ignore_index=1, class_weights=[1, 2, 4])
    assert total == 3 * 1 + 2 * 4
    logits = xentjax.logits_from_probabilities(
        put(mesh, np.full(8, 0.75, np.float32), "data"), binary=True
    )
    np.testing.assert_allclose(logits, np.log(3), rtol=1e-6)


@pytest.mark.slow
def test_one_layer_with_other_weights_on_each_device(plans, exact_matmuls):
    (arrays, labels), weights = layer((5,)), np.arange(10, dtype=np.float32)

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("data")), out_specs=P())
    def loss(arrays, weights):
        options = {"weights": weights, "reduction": "sum", "memory_limit": IN_STEPS}
        local = xentjax.linear_cross_entropy(*arrays[:2], labels, bias=arrays[2], **options)
        return jax.lax.psum(local, "data")

    expected = unfused(arrays, labels, weights=weights[:5] + weights[5:], reduction="sum")
    assert_matches(jax.jit(jax.value_and_grad(loss))(arrays, weights), expected)


def test_class_axis_name_outside_shard_map():
    with pytest.raises(ValueError, match=r"class_axis_name='model'.*shard_map"):
        xentjax.cross_entropy(jnp.zeros((2, 3)), [0, 1], class_axis_name="model")
