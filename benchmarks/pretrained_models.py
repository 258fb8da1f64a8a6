"""Three pretrained models, ported to plain JAX as ports usually are, each with one real batch.

They are written for float32 and compute in their weights' dtype. Like the originals, they take the
statistics of norms, the rotary angles and the softmax in float32, so casting by hand is a fair way
to run them. The weights come from Hugging Face. Nothing here imports xentjax.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from skimage import data, transform
from tokenizers import Tokenizer

TEXT = (
    "The lighthouse stands on a rock two miles from the shore. For more than a century its keepers "
    "rowed out every month with oil, flour and letters, and in winter they were often cut off for "
    "weeks. The lamp was made automatic in 1974, and since then nobody has lived there. Visitors "
    "can still climb the two hundred steps to the top, where the old lens throws small rainbows on "
    "the walls. On a clear day they can see the whole coast, from the harbour in the north to the "
    "cliffs in the south, and sometimes a line of fishing boats on their way home."
)
SUMMARY = "Nobody has lived in the lighthouse since 1974, but visitors can still climb it."


class Port(NamedTuple):
    loss: Callable[..., jax.Array]
    params: Any
    batch: tuple[Any, ...]


def weights(repository: str) -> dict[str, Any]:
    """The repository's floating-point tensors in float32, nested by the parts of their names."""
    tree: dict[str, Any] = {}
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if jnp.issubdtype(tensor.dtype, jnp.floating):
            *parents, last = name.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = tensor.astype(jnp.float32)
    return tree


def tokens(repository: str, text: str) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    return np.array(tokenizer.compile().encode(text).ids)


def numbered(layers):
    return [layers[str(i)] for i in range(len(layers))]


def linear(p, x):
    return x @ p["weight"].T


def rms_norm(p, x, eps):
    wide = x.astype(jnp.float32)
    normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + eps)
    return p["weight"] * normed.astype(x.dtype)


def split_heads(x):
    return x.reshape(len(x), -1, 64)


def attend(q, k, v, scale=1.0, bias=0.0, causal=False):
    scores = jnp.einsum("qhd,khd->hqk", q, k) * scale + bias
    if causal:
        scores = jnp.where(jnp.tri(len(q), dtype=bool), scores, jnp.finfo(scores.dtype).min)
    odds = jax.nn.softmax(scores.astype(jnp.float32)).astype(v.dtype)
    return jnp.einsum("hqk,khd->qhd", odds, v).reshape(len(q), -1)


def mean_loss(logits, labels):
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -jnp.take_along_axis(log_probs, labels[:, None], axis=1).mean()


def smollm2() -> Port:
    """A Llama: rotary embeddings, RMSNorm, grouped queries. It predicts each next token."""
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"

    def rotate(x, angles):
        turned = jnp.concatenate([-x[..., 32:], x[..., :32]], axis=-1)
        return x * jnp.cos(angles).astype(x.dtype) + turned * jnp.sin(angles).astype(x.dtype)

    def loss(params, ids):
        x = params["embed_tokens"]["weight"][ids[:-1]]
        frequencies = 100_000.0 ** (-jnp.arange(0, 64, 2) / 64)
        angles = jnp.einsum("i,j->ij", jnp.arange(len(x), dtype=jnp.float32), frequencies)
        angles = jnp.tile(angles, 2)[:, None]
        for layer in numbered(params["layers"]):
            p, h = layer["self_attn"], rms_norm(layer["input_layernorm"], x, 1e-5)
            q, k, v = (split_heads(linear(p[f"{name}_proj"], h)) for name in "qkv")
            k, v = jnp.repeat(rotate(k, angles), 3, axis=1), jnp.repeat(v, 3, axis=1)
            x += linear(p["o_proj"], attend(rotate(q, angles), k, v, scale=0.125, causal=True))
            p, h = layer["mlp"], rms_norm(layer["post_attention_layernorm"], x, 1e-5)
            h = jax.nn.silu(linear(p["gate_proj"], h)) * linear(p["up_proj"], h)
            x += linear(p["down_proj"], h)
        return mean_loss(linear(params["embed_tokens"], rms_norm(params["norm"], x, 1e-5)), ids[1:])

    return Port(loss, weights(repository)["model"], (tokens(repository, TEXT),))


def t5_buckets(length: int, causal: bool) -> np.ndarray:
    """Which of 32 learned biases each pair of positions gets."""
    ahead = np.arange(length) - np.arange(length)[:, None]
    count, distance = (32, np.maximum(-ahead, 0)) if causal else (16, abs(ahead))
    near = count // 2
    far = near + np.log(np.maximum(distance, 1) / near) / np.log(128 / near) * near
    buckets = np.where(distance < near, distance, np.minimum(far.astype(int), count - 1))
    return buckets if causal else buckets + count * (ahead > 0)


def flan_t5(repository: str = "google/flan-t5-small") -> Port:
    """An encoder and a decoder, scored on a summary of the text."""

    def attention(p, x, memory, **options):
        q, k, v = linear(p["q"], x), linear(p["k"], memory), linear(p["v"], memory)
        return linear(p["o"], attend(*map(split_heads, (q, k, v)), **options))

    def stack(params, x, memory=None):
        blocks, causal = (
            [numbered(b["layer"]) for b in numbered(params["block"])],
            memory is not None,
        )
        table = blocks[0][0]["SelfAttention"]["relative_attention_bias"]["weight"]
        bias = table[t5_buckets(len(x), causal)].transpose(2, 0, 1)
        for own, *cross, last in blocks:
            h = rms_norm(own["layer_norm"], x, 1e-6)
            x += attention(own["SelfAttention"], h, h, bias=bias, causal=causal)
            for p in cross:
                x += attention(p["EncDecAttention"], rms_norm(p["layer_norm"], x, 1e-6), memory)
            p, h = last["DenseReluDense"], rms_norm(last["layer_norm"], x, 1e-6)
            x += linear(p["wo"], jax.nn.gelu(linear(p["wi_0"], h)) * linear(p["wi_1"], h))
        return rms_norm(params["final_layer_norm"], x, 1e-6)

    def loss(params, source, target):
        embed = params["shared"]["weight"]
        memory = stack(params["encoder"], embed[source])
        x = stack(params["decoder"], embed[jnp.pad(target[:-1], (1, 0))], memory)
        return mean_loss(linear(params["lm_head"], x), target)

    batch = tokens(repository, f"summarize: {TEXT}"), tokens(repository, SUMMARY)
    return Port(loss, weights(repository), batch)


def resnet18() -> Port:
    """With BatchNorm frozen, as in fine-tuning, on four of scikit-image's photographs."""

    def convolve(conv, norm, x, stride=1):
        padding = [(conv["weight"].shape[-1] // 2,) * 2] * 2
        x = jax.lax.conv_general_dilated(x, conv["weight"], (stride, stride), padding)
        names = "running_mean", "running_var", "weight", "bias"
        mean, variance, weight, bias = (norm[name][:, None, None] for name in names)
        mean, variance = jax.lax.stop_gradient((mean, variance))
        return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * weight + bias

    def loss(params, images, labels):
        x = jax.nn.relu(convolve(params["conv1"], params["bn1"], images, 2))
        window, strides, padding = (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0), (0, 0), (1, 1), (1, 1)]
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, strides, padding)
        for p in (p for stage in "1234" for p in numbered(params[f"layer{stage}"])):
            h = jax.nn.relu(convolve(p["conv1"], p["bn1"], x, 2 if "downsample" in p else 1))
            x = convolve(*numbered(p["downsample"]), x, 2) if "downsample" in p else x
            x = jax.nn.relu(x + convolve(p["conv2"], p["bn2"], h))
        return mean_loss(linear(params["fc"], x.mean(axis=(2, 3))) + params["fc"]["bias"], labels)

    photographs = data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]
    labels = np.array([281, 967, 657, 670])  # tabby, espresso, missile, motor scooter
    images = np.stack([transform.resize(image, (224, 224)) for image in photographs])
    images = (images - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    batch = images.transpose(0, 3, 1, 2).astype(np.float32), labels
    return Port(loss, weights("timm/resnet18.a1_in1k"), batch)


PORTS = {"SmolLM2-135M": smollm2, "Flan-T5-small": flan_t5, "ResNet-18": resnet18}
