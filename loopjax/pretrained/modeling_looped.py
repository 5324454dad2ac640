"""A looped transformer for `transformers`, written by `loopjax export --to transformers`.

The same blocks run `config.loops` times. To run at another depth, load it with `loops=N`.
This file is the same for every model, and needs only PyTorch and `transformers`.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "half_relu_squared": lambda x: 0.5 * F.relu(x).square(),
    "swiglu": F.silu,
}
TIME_FREQUENCIES = 128


class LoopedConfig(PreTrainedConfig):
    """Its fields are loopjax's `model.` keys, and config.json states every one.

    `loops` is the depth that runs, and `trained_loops` the one that it was trained at. For a model
    that reads the sizes of its steps, `schedule` may list them. They sum to 1.
    """

    model_type = "loopjax_looped"
    attribute_map: ClassVar = {
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_size",
        "max_position_embeddings": "context",
    }

    def __init__(self, loops: int = 1, schedule: list[float] | None = None, **fields: Any) -> None:
        self.loops, self.schedule = loops, schedule
        # transformers also makes one with no fields, to find the defaults.
        fields = {"prelude": 0, "groups": 1, "blocks": 1, "coda": 0} | fields
        super().__init__(**fields)

    @property
    def num_hidden_layers(self) -> int:
        """Each pass of a block has a layer of the cache."""
        return self.prelude + self.groups * self.blocks * self.loops + self.coda

    def step_sizes(self) -> list[float]:
        if type(self.loops) is not int or self.loops < 1:
            raise ValueError(f"loops must be a whole number from 1, not {self.loops!r}.")
        if self.step_scale is not None and self.loops > self.trained_loops:
            raise ValueError(f"This model has step scales for only {self.trained_loops} loops.")
        if self.schedule is None:
            return [1 / self.loops] * self.loops
        if self.modulation != "time_and_step":
            raise ValueError("This model does not read the sizes of its steps. Set only loops.")
        sizes = list(self.schedule)
        if len(sizes) != self.loops or min(sizes) <= 0 or abs(sum(sizes) - 1) > 1e-5:
            raise ValueError(f"schedule must be loops={self.loops} positive sizes that sum to 1.")
        return sizes


@dataclasses.dataclass
class LoopedOutput(CausalLMOutputWithPast):
    """With a gate, `gate_logits` is [groups, batch, length, loops]: the logit of stopping."""

    gate_logits: Tensor | None = None


@dataclasses.dataclass
class Pass:
    """What all blocks of one call share."""

    # [batch, length], and [batch, 1, length, keys].
    positions: Tensor
    visible: Tensor
    cache: DynamicCache | None
    passes_done: int = 0


def at_iteration(stacked: Tensor, iteration: int) -> Tensor:
    """Iterations count from 0, and those past the last adapter use that one."""
    return stacked[min(iteration, len(stacked) - 1)]


def offsets(sets: int, vector: Tensor | None) -> nn.Parameter | None:
    return nn.Parameter(torch.zeros(sets, len(vector))) if sets and vector is not None else None


def with_offset(vector: Tensor, stacked: Tensor | None, iteration: int) -> Tensor:
    return vector if stacked is None else vector + at_iteration(stacked, iteration)


def unit_length(x: Tensor, eps: float) -> Tensor:
    return (x.float() * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


class Adapted(nn.Module):
    """A linear map, with one low-rank adapter or with `sets` of them, one for each iteration."""

    def __init__(self, inputs: int, outputs: int, bias: bool, rank: int, sets: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        rank, stack = min(rank, inputs, outputs), (sets,) if sets else ()
        self.lora_a = nn.Parameter(torch.randn(*stack, inputs, rank) * inputs**-0.5)
        self.lora_b = nn.Parameter(torch.zeros(*stack, rank, outputs))
        self.lora_bias = offsets(sets, self.bias)

    def forward(self, x: Tensor, iteration: int) -> Tensor:
        a, b = (at_iteration(w, iteration) if w.ndim > 2 else w for w in (self.lora_a, self.lora_b))
        bias = None if self.bias is None else with_offset(self.bias, self.lora_bias, iteration)
        return F.linear(x, self.weight, bias) + x @ a @ b


def linear(inputs: int, outputs: int, bias: bool, rank: int, sets: int) -> nn.Module:
    return Adapted(inputs, outputs, bias, rank, sets) if rank else nn.Linear(inputs, outputs, bias)


def apply(layer: nn.Module, x: Tensor, iteration: int) -> Tensor:
    """Other libraries may have wrapped an `nn.Linear`, and know of no iteration."""
    return layer(x, iteration) if isinstance(layer, Adapted) else layer(x)


class Norm(nn.Module):
    def __init__(self, width: int, kind: str, eps: float, gains: bool, sets: int = 0) -> None:
        super().__init__()
        self.kind, self.eps = kind, eps
        self.weight = nn.Parameter(torch.ones(width)) if gains else None
        self.bias = nn.Parameter(torch.zeros(width)) if gains and kind == "layer" else None
        self.lora_gain, self.lora_bias = offsets(sets, self.weight), offsets(sets, self.bias)

    def forward(self, x: Tensor, iteration: int = 0) -> Tensor:
        y = x.float()
        if self.kind == "layer":
            y = y - y.mean(-1, keepdim=True)
        if self.kind == "unit":
            y = unit_length(y, self.eps)
        else:
            y = y * (y.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        if self.weight is not None:
            y = y * with_offset(self.weight, self.lora_gain, iteration)
        if self.bias is not None:
            y = y + with_offset(self.bias, self.lora_bias, iteration)
        return y.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: LoopedConfig, layer: int, rank: int, sets: int) -> None:
        super().__init__()
        self.config, width, head = config, config.width, config.head_size
        inner, kv_inner = config.heads * head, config.kv_heads * head
        bias = config.bias or config.attention_bias != "none"
        self.query = linear(width, inner, bias or config.qk_bias, rank, sets)
        self.key = linear(width, kv_inner, bias or config.qk_bias, rank, sets)
        self.value = linear(width, kv_inner, bias, rank, sets)
        self.out = linear(inner, width, config.bias or config.attention_bias == "all", rank, sets)
        self.gate = linear(width, inner, bias, rank, sets) if config.attention_gate else None
        if config.qk_norm:
            eps = config.norm_eps if config.qk_norm_eps is None else config.qk_norm_eps
            self.query_norm = Norm(head, "rms", eps, config.qk_norm_gains, sets)
            self.key_norm = Norm(head, "rms", eps, config.qk_norm_gains, sets)
        windows, bases = config.windows or [0], config.rotary_bases or [config.rotary_base]
        self.window, self.base = windows[layer % len(windows)], bases[layer % len(bases)]

    def forward(self, x: Tensor, call: Pass, iteration: int) -> Tensor:
        config = self.config
        q, k, v = (
            apply(layer, x, iteration).unflatten(-1, (-1, config.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if config.qk_norm and config.qk_norm_order == "before_rotary":
            q, k = self.query_norm(q, iteration), self.key_norm(k, iteration)
        if config.positions == "rotary":
            angles = call.positions[:, None, :, None] * self.rotary_rates(x.device)
            q, k = self.rotate(q, angles), self.rotate(k, angles)
        if config.qk_norm and config.qk_norm_order == "after_rotary":
            q, k = self.query_norm(q, iteration), self.key_norm(k, iteration)
        if call.cache is not None:
            k, v = call.cache.update(k, v, call.passes_done)
        call.passes_done += 1

        visible = call.visible
        if self.window:  # Padding takes no room in it.
            counts = visible.cumsum(-1)
            visible = visible & (counts > counts[..., -1:] - self.window)
        mixed = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        mixed = mixed.transpose(1, 2).flatten(2)
        if self.gate is not None:
            mixed = mixed * apply(self.gate, x, iteration).sigmoid()
        return apply(self.out, mixed, iteration)

    def rotary_rates(self, device: torch.device) -> Tensor:
        head = self.config.head_size
        rates = self.base ** -(torch.arange(0, head, 2, device=device).float() / head)
        if not self.config.rotary_scaling:
            return rates
        factor, low, high, context = self.config.rotary_scaling
        unscaled = ((rates * context / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        return rates * (unscaled + (1 - unscaled) / factor)

    def rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        cos, sin, by_halves = angles.cos(), angles.sin(), self.config.rotary_pairs == "halves"
        a, b = x.chunk(2, -1) if by_halves else (x[..., ::2], x[..., 1::2])
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -2 if by_halves else -1)
        return turned.flatten(-2).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, config: LoopedConfig, rank: int, sets: int) -> None:
        super().__init__()
        self.kind, width, hidden = config.ffn, config.width, config.ffn_width
        self.up = linear(width, hidden, config.bias, rank, sets)
        if self.kind == "swiglu":
            self.gate = linear(width, hidden, config.bias, rank, sets)
        self.down = linear(hidden, width, config.bias, rank, sets)

    def forward(self, x: Tensor, call: Pass, iteration: int) -> Tensor:
        activation, up = ACTIVATIONS[self.kind], apply(self.up, x, iteration)
        is_gated = self.kind == "swiglu"
        hidden = activation(apply(self.gate, x, iteration)) * up if is_gated else activation(up)
        return apply(self.down, hidden, iteration)


class Block(nn.Module):
    def __init__(self, config: LoopedConfig, layer: int, is_looped: bool) -> None:
        super().__init__()
        rank = config.lora_rank if is_looped or config.lora_blocks == "all" else 0
        sets = config.lora_loops if is_looped and rank else 0
        self.placement = config.norm_placement
        is_modulated = is_looped and config.modulation != "none"
        self.modulation = nn.Linear(config.width, 4 * config.width) if is_modulated else None

        def norm(is_there: bool, gains: bool) -> Norm | None:
            return (
                Norm(config.width, config.norm, config.norm_eps, gains, sets) if is_there else None
            )

        before = self.placement != "post", config.norm_gains and not is_modulated
        after = self.placement != "pre", config.norm_gains
        self.attention_norm, self.attention_post_norm = norm(*before), norm(*after)
        self.ffn_norm, self.ffn_post_norm = norm(*before), norm(*after)
        self.attention = Attention(config, layer, rank, sets)
        self.ffn = FeedForward(config, rank, sets)

    def forward(
        self,
        x: Tensor,
        call: Pass,
        iteration: int = 0,
        scale: Tensor | float = 1.0,
        condition: Tensor | None = None,
    ) -> Tensor:
        gates: list[Any] = [1.0, 1.0]
        gains: list[Any] = [0.0, 0.0]
        if self.modulation is not None:
            signals = self.modulation(F.silu(condition)).chunk(4, -1)
            gates, gains = signals[:2], signals[2:]
        layers: Any = (
            (self.attention_norm, self.attention, self.attention_post_norm),
            (self.ffn_norm, self.ffn, self.ffn_post_norm),
        )
        for (norm, layer, post_norm), gate, gain in zip(layers, gates, gains, strict=True):
            update = layer(x if norm is None else (1 + gain) * norm(x, iteration), call, iteration)
            if post_norm is None:
                x = x + scale * gate * update
            elif self.placement == "sandwich":
                x = x + scale * gate * post_norm(update, iteration)
            else:
                x = post_norm(x + scale * gate * update, iteration)
        return x


class ScalarEmbedding(nn.Module):
    def __init__(self, config: LoopedConfig) -> None:
        super().__init__()
        self.first = nn.Linear(2 * TIME_FREQUENCIES, config.width)
        self.second = nn.Linear(config.width, config.width)
        self.scale = config.modulation_scale

    def forward(self, value: float, like: Tensor) -> Tensor:
        powers = torch.arange(TIME_FREQUENCIES, device=like.device).float() / TIME_FREQUENCIES
        angles = self.scale * value * 10000.0**-powers
        waves = torch.cat([angles.cos(), angles.sin()]).to(like.dtype)
        return self.second(F.silu(self.first(waves)))


class Loop(nn.Module):
    def __init__(self, config: LoopedConfig, first_layer: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        layers = range(first_layer, first_layer + config.blocks)
        self.blocks = nn.ModuleList(Block(config, layer, True) for layer in layers)
        if config.injection == "adapter":
            self.adapter = nn.Linear(2 * width, width, config.adapter_bias)
        if config.injection in ("decay", "orthogonal"):
            self.log_rate = nn.Parameter(torch.zeros(width))
            self.step_bias = nn.Parameter(torch.zeros(width))
            self.source_map = nn.Linear(width, width, False)
        if config.modulation != "none":
            self.time_embedding = ScalarEmbedding(config)
        if config.modulation == "time_and_step":
            self.step_embedding = ScalarEmbedding(config)
        if config.step_scale is not None:
            self.step_scales = nn.Parameter(torch.zeros(config.trained_loops))
        if config.gate != "none":
            self.gate = nn.Linear(width + (config.gate == "router"), 1)
        if config.gate == "mlp":
            self.gate_hidden = nn.Linear(width, width)

    def forward(self, source: Tensor, call: Pass, norm: Norm) -> tuple[Tensor, Tensor | None]:
        """The last state, and the gate's logits as [batch, length, loops]."""
        config, logits = self.config, []
        mixture, remaining = torch.zeros_like(source), torch.ones_like(source[..., :1])
        for iteration, state in enumerate(self.states(source, call, norm)):
            if config.gate != "none":
                logits.append(self.gate_logit(state, iteration))
            if config.gate == "router":  # It weights each state by the chance of stopping there.
                is_last = iteration == config.loops - 1
                chance = remaining if is_last else remaining * logits[-1].sigmoid()
                mixture, remaining = mixture + chance * state, remaining - chance
        last = mixture if config.gate == "router" else state
        return last, torch.cat(logits, -1) if logits else None

    def states(self, source: Tensor, call: Pass, norm: Norm) -> Iterator[Tensor]:
        config, time = self.config, 0.0
        state = source if config.injection in ("none", "unit_sum") else torch.zeros_like(source)
        for iteration, size in enumerate(config.step_sizes()):
            condition = None
            if config.modulation == "time_and_step":
                condition = self.time_embedding(time, source) + self.step_embedding(size, source)
            elif config.modulation == "iteration":
                condition = self.time_embedding(iteration, source)
            state, scale = self.inject(state, source), self.update_scale(iteration)
            for block in self.blocks:
                state = block(state, call, iteration, scale, condition)
            state = norm(state) if config.loop_norm else state
            time += size
            yield state

    def inject(self, state: Tensor, source: Tensor) -> Tensor:
        kind, eps = self.config.injection, self.config.norm_eps
        if kind == "none":
            return state
        if kind == "add":
            return state + source
        if kind == "adapter":
            return self.adapter(torch.cat([state, source], -1))
        if kind == "unit_sum":
            return unit_length(state, eps) + unit_length(source, eps)
        size = F.softplus(self.step_bias)
        kept = (-size * self.log_rate.exp()).exp() * state
        injected = size * self.source_map(source)
        if kind == "orthogonal":
            overlap = (kept * injected).sum(-1, keepdim=True)
            kept = kept - overlap / (injected.square().sum(-1, keepdim=True) + 1e-6) * injected
        return kept + injected

    def update_scale(self, iteration: int) -> Tensor | float:
        config, scale = self.config, 1.0
        if config.residual_scaling is not None:
            layers = config.groups * config.blocks
            scale = config.residual_scaling / (config.trained_loops * math.sqrt(layers))
        if config.step_scale is None:
            return scale
        return scale * F.softplus(self.step_scales[iteration])

    def gate_logit(self, state: Tensor, iteration: int) -> Tensor:
        if self.config.gate == "mlp":
            state = F.gelu(self.gate_hidden(state), approximate="tanh")
        if self.config.gate == "router":
            state = F.pad(state, (0, 1), value=iteration / max(1, self.config.loops - 1))
        return self.gate(state)


class LoopedForCausalLM(PreTrainedModel, GenerationMixin):
    """An embedding, a prelude, one or more loops, a coda and a head. Every token runs all loops."""

    config_class = LoopedConfig
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012
    _no_split_modules = ["Block"]  # noqa: RUF012
    _supports_sdpa = True

    def __init__(self, config: LoopedConfig) -> None:
        super().__init__(config)
        config.step_sizes()  # A wrong depth is refused at once.
        width, coda_start = config.width, config.prelude + config.groups * config.blocks
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        if config.positions == "learned":
            self.position_embedding = nn.Embedding(config.context, width)
        self.prelude = nn.ModuleList(Block(config, n, False) for n in range(config.prelude))
        firsts = range(config.prelude, coda_start, config.blocks)
        self.groups = nn.ModuleList(Loop(config, first) for first in firsts)
        self.coda = nn.ModuleList(Block(config, coda_start + n, False) for n in range(config.coda))
        self.final_norm: Any = nn.Identity()
        if config.norm_placement != "post":
            self.final_norm = Norm(width, config.norm, config.norm_eps, config.norm_gains)
        self.lm_head = nn.Linear(width, config.vocab_size, False)
        if config.logit_scale:
            self.logit_scale = nn.Parameter(torch.full([config.vocab_size], config.logit_scale))
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **options: Any,
    ) -> LoopedOutput | tuple:
        config = self.config
        for name in ("output_attentions", "output_hidden_states"):
            if options.get(name):
                raise ValueError(f"This model has no {name}. loopjax can capture any value.")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if cache is None:  # Earlier releases of transformers have this name for it.
            cache = options.pop("past_key_values", None)
        if cache is None and (labels is None if use_cache is None else use_cache):
            cache = DynamicCache()
        call = self.begin(x, attention_mask, position_ids, cache)

        x = x * config.embedding_scale
        if config.positions == "learned":
            x = x + self.position_embedding(call.positions)
        for block in self.prelude:
            x = block(x, call)
        gates = []
        for loop in self.groups:
            x, gate = loop(x, call, self.final_norm)
            gates.append(gate)
        if config.coda or not config.loop_norm:
            x = self.final_norm(x) if config.coda_norm else x
            for block in self.coda:
                x = block(x, call)
            x = self.final_norm(x)

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(x[:, kept])
        if config.logit_scale:
            logits = logits * self.logit_scale / config.logit_scale
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, config.vocab_size, **options)
        gate_logits = None if config.gate == "none" else torch.stack(gates)
        output = LoopedOutput(loss, logits, cache, gate_logits=gate_logits)
        return output.to_tuple() if options.get("return_dict") is False else output

    def begin(
        self, x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: DynamicCache | None
    ) -> Pass:
        if not isinstance(cache, DynamicCache | None) or (mask is not None and mask.ndim != 2):
            raise ValueError("This model takes a DynamicCache, and a mask of [batch, length].")
        (rows, length, _), past = x.shape, 0 if cache is None else cache.get_seq_length()
        if cache is not None and past and len(cache.layers) != self.config.num_hidden_layers:
            raise ValueError("The cache was filled at another depth. Start a new one.")
        if mask is not None and mask.shape[1] != past + length:
            raise ValueError("The mask must cover the tokens in the cache and the new ones.")
        keys = torch.arange(past + length, device=x.device)
        queries = keys[past:, None]
        is_real = (torch.ones_like(keys) if mask is None else mask).bool().expand(rows, -1)
        visible = (keys <= queries) & is_real[:, None]
        if positions is None:
            positions = (is_real.cumsum(-1) - 1).clamp(min=0)[:, past:]
        elif mask is None and not past:  # Packed texts each count their positions afresh.
            texts = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
            visible = visible & (texts[:, None] == texts[..., None])
        if self.config.positions == "learned" and positions.max() >= self.config.context:
            raise ValueError(f"This model has only {self.config.context} learned positions.")
        # Padding sees itself, as a softmax over nothing is not a number.
        return Pass(positions, (visible | (keys == queries))[:, None], cache)
