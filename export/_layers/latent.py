"""DeepSeek's latent attention, which attends to the cached latents without expanding them.

The keys' up projection is applied to the queries instead, and the values' to attention's result.
"""

import onnx_ir as ir

from catlass_ep._model import graph_names as names
from catlass_ep.custom_ops import attention_post, head_norm, latent_append, matmul, mla, rms_norm
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._families.description import LatentSettings
from catlass_ep.export._graph.builder import TOKEN_AXIS, dims_of
from catlass_ep.export._layers.parts import Mixer, Parts

# The two inner norms ignore the config's epsilon.
_EPSILON = 1e-6
# With this kernel, a token's bits do not depend on the batch.
_VARIANT = "basic"


class LatentAttention(Mixer[LatentSettings]):
    """From the append to the last projection, everything has the cache's type, as Mla needs."""

    has_derivatives = True

    def __init__(self, parts: Parts, index: int, settings: LatentSettings) -> None:
        super().__init__(parts, index, settings)
        self._builder = parts.builder
        self._type = parts.interface.cache_type
        rows = settings.heads * (settings.plain_size + settings.value_size)
        self._up_projection = parts.tensors.matrix(f"{self.name}.kv_b_proj", rows, settings.kv_rank)

    def mix(self, x: ir.Value) -> ir.Value:
        builder = self._builder
        interface = self.parts.interface
        settings = self.settings
        q_plain, q_rope, latents, ropes = builder.ours(
            latent_append,
            f"{self.name}.append",
            q=self._queries(x),
            kv=self._keys(x),
            kv_cache=interface.past(self.index, "key", [names.PAGES, names.PAGE_SIZE, 1, settings.kv_rank]),
            rope_cache=interface.past(
                self.index, "value", [names.PAGES, names.PAGE_SIZE, 1, settings.rope_size]
            ),
            num_heads=settings.heads,
            **interface.placement,
            **interface.rotation(settings.rotary),
        )
        interface.present(self.index, "key", latents)
        interface.present(self.index, "value", ropes)
        w_uk = builder.lazy(
            f"{self.name}.w_uk",
            self._type,
            (settings.heads, settings.plain_size, settings.kv_rank),
            lambda: self._by_head()[:, : settings.plain_size],
        )
        absorbed = builder.ours(matmul, f"{self.name}.absorb", a=q_plain, b=w_uk, variant=_VARIANT)[0]
        dims: list[int | str] = [TOKEN_AXIS, settings.heads, settings.kv_rank]
        q = builder.stock("Transpose", f"{self.name}.by_token", absorbed, dims=dims, perm=[1, 0, 2])
        operands = {"q": q, "q_rope": q_rope, "kv_cache": latents, "rope_cache": ropes, **interface.placement}
        return builder.ours(mla, self.name, scale=settings.scale, mask="causal_bottom_right", **operands)[0]

    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        builder = self._builder
        settings = self.settings
        name = self.name
        hidden = self.parts.config.hidden
        output = self.parts.tensors.matrix(f"{name}.o_proj", hidden, settings.heads * settings.value_size)
        w_uv = builder.lazy(
            f"{name}.w_uv",
            self._type,
            (settings.heads, settings.kv_rank, settings.value_size),
            lambda: self._by_head()[:, settings.plain_size :].swapaxes(1, 2),
        )
        w_o = builder.lazy(f"{name}.w_o", self._type, (output.k, output.rows), lambda: output.floats().T)
        x = builder.stock("Unsqueeze", f"{name}.batched", mixed, [0], dims=[1, *dims_of(mixed)])
        y = builder.ours(attention_post, f"{name}.o_proj", 1, x=x, w_uv=w_uv, w_o=w_o, variant=_VARIANT)[0]
        y = builder.stock("Squeeze", f"{name}.unbatched", y, [0], dims=dims_of(y)[1:])
        if self._type != stream.dtype:
            y = builder.stock("Cast", f"{name}.widened", y, dtype=stream.dtype, to=int(ir.DataType.FLOAT))
        if settings.has_biases:
            bias = self.parts.tensors.floats(f"{name}.o_proj.bias", hidden)
            y = builder.stock("Add", f"{name}.biased", y, bias)
        return builder.stock("Add", f"{name}.added", stream, y)

    def _by_head(self) -> Array:
        return self._up_projection.floats().reshape(self.settings.heads, -1, self.settings.kv_rank)

    def _queries(self, x: ir.Value) -> ir.Value:
        settings = self.settings
        width = settings.heads * (settings.plain_size + settings.rope_size)
        if not settings.q_rank:
            return self.parts.linear(f"{self.name}.q_proj", x, width)
        low = self.parts.linear(f"{self.name}.q_a_proj", x, settings.q_rank, settings.has_biases)
        norm = f"{self.name}.q_a_layernorm"
        gains = self.parts.constant(f"{norm}.weight", settings.q_rank)
        normed = self._builder.ours(rms_norm, norm, 1, x=low, weight=gains, epsilon=_EPSILON)[0]
        return self.parts.linear(f"{self.name}.q_b_proj", normed, width)

    def _keys(self, x: ir.Value) -> ir.Value:
        settings = self.settings
        width = settings.kv_rank + settings.rope_size
        kv = self.parts.linear(f"{self.name}.kv_a_proj_with_mqa", x, width, settings.has_biases)
        norm = f"{self.name}.kv_a_layernorm"
        gains = self.parts.tensors.floats(f"{norm}.weight", settings.kv_rank)
        weight = self._builder.constant(f"{norm}.weight", gains[None])
        return self._builder.ours(head_norm, norm, x=kv, weight=weight, epsilon=_EPSILON)[0]
