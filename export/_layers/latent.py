"""DeepSeek's latent attention, with the keys' up projection moved to the queries and the values' behind."""

import onnx_ir as ir

from catlass_ep._model import graph_names as names
from catlass_ep.custom_ops import attention_post, head_norm, latent_append, matmul, mla, rms_norm
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._layers.parts import Mixer, Parts

# The two inner norms do not take the config's.
_EPSILON = 1e-6
# With it, a token's bits do not depend on the batch.
_VARIANT = "basic"


class LatentAttention(Mixer):
    """From the append to the last projection, everything has the cache's type, as Mla needs."""

    has_derivatives = True

    def __init__(self, parts: Parts, index: int) -> None:
        super().__init__(parts, index)
        self._builder, self._tensors, self._config = parts.builder, parts.tensors, parts.config
        assert parts.config.latent is not None
        self._sizes, self._type = parts.config.latent, parts.interface.cache_type
        rows = parts.config.heads * (self._sizes.plain + self._sizes.value)
        self._up_projection = parts.tensors.matrix(f"{self.name}.kv_b_proj", rows, self._sizes.kv_rank)

    def mix(self, x: ir.Value) -> ir.Value:
        builder, interface, sizes, name = self._builder, self.parts.interface, self._sizes, self.name
        index, layer, heads = self.index, self.layer, self._config.heads
        pools = {
            port: interface.past(index, kind, [names.PAGES, names.PAGE_SIZE, 1, size])
            for port, kind, size in [("kv_cache", "key", sizes.kv_rank), ("rope_cache", "value", sizes.rope)]
        }
        q_plain, q_rope, latents, ropes = builder.ours(
            latent_append,
            f"{name}.append",
            q=self._queries(x),
            kv=self._keys(x),
            num_heads=heads,
            **pools,
            **interface.placement,
            **interface.rotation(layer.rotary),
        )
        interface.present(index, "key", latents)
        interface.present(index, "value", ropes)
        w_uk = builder.lazy(
            f"{name}.w_uk",
            self._type,
            (heads, sizes.plain, sizes.kv_rank),
            lambda: self._by_head()[:, : sizes.plain],
        )
        absorbed = builder.ours(matmul, f"{name}.absorb", a=q_plain, b=w_uk, variant=_VARIANT)[0]
        q = builder.stock(
            "Transpose",
            f"{name}.by_token",
            absorbed,
            dims=[dims_of(x)[0], heads, sizes.kv_rank],
            perm=[1, 0, 2],
        )
        operands = {"q": q, "q_rope": q_rope, "kv_cache": latents, "rope_cache": ropes, **interface.placement}
        return builder.ours(mla, name, scale=layer.scale, mask="causal_bottom_right", **operands)[0]

    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        builder, sizes, name, config = self._builder, self._sizes, self.name, self._config
        output = self._tensors.matrix(f"{name}.o_proj", config.hidden, config.heads * sizes.value)
        w_uv = builder.lazy(
            f"{name}.w_uv",
            self._type,
            (config.heads, sizes.kv_rank, sizes.value),
            lambda: self._by_head()[:, sizes.plain :].swapaxes(1, 2),
        )
        w_o = builder.lazy(f"{name}.w_o", self._type, (output.k, output.rows), lambda: output.floats().T)
        x = builder.stock("Unsqueeze", f"{name}.batched", mixed, [0], dims=[1, *dims_of(mixed)])
        y = builder.ours(attention_post, f"{name}.o_proj", 1, x=x, w_uv=w_uv, w_o=w_o, variant=_VARIANT)[0]
        y = builder.stock("Squeeze", f"{name}.unbatched", y, [0], dims=dims_of(y)[1:])
        if self._type != ir.DataType.FLOAT:
            y = builder.stock(
                "Cast", f"{name}.widened", y, dtype=ir.DataType.FLOAT, to=int(ir.DataType.FLOAT)
            )
        if config.out_bias:
            y = builder.stock(
                "Add", f"{name}.biased", y, self._tensors.floats(f"{name}.o_proj.bias", config.hidden)
            )
        return builder.stock("Add", f"{name}.added", stream, y)

    def _by_head(self) -> Array:
        return self._up_projection.floats().reshape(self._config.heads, -1, self._sizes.kv_rank)

    def _linear(self, module: str, x: ir.Value, rows: int, has_bias: bool) -> ir.Value:
        return self.parts.linear(f"{self.name}.{module}", x, rows, has_bias)

    def _queries(self, x: ir.Value) -> ir.Value:
        builder, sizes, name = self._builder, self._sizes, f"{self.name}.q_a_layernorm"
        width = self._config.heads * (sizes.plain + sizes.rope)
        if not sizes.q_rank:
            return self._linear("q_proj", x, width, False)
        low = self._linear("q_a_proj", x, sizes.q_rank, self._config.qkv_bias)
        gains = builder.constant(f"{name}.weight", self._tensors.floats(f"{name}.weight", sizes.q_rank))
        return self._linear(
            "q_b_proj",
            builder.ours(rms_norm, name, 1, x=low, weight=gains, epsilon=_EPSILON)[0],
            width,
            False,
        )

    def _keys(self, x: ir.Value) -> ir.Value:
        builder, sizes, name = self._builder, self._sizes, f"{self.name}.kv_a_layernorm"
        kv = self._linear("kv_a_proj_with_mqa", x, sizes.kv_rank + sizes.rope, self._config.qkv_bias)
        gains = builder.constant(
            f"{name}.weight", self._tensors.floats(f"{name}.weight", sizes.kv_rank)[None]
        )
        return builder.ours(head_norm, name, x=kv, weight=gains, epsilon=_EPSILON)[0]
