"""A model as a list of layers, each of which says what it computes and how its tensors are named.

Names are those of the checkpoint, without the layer's prefix and without ".weight".
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from tierline.model.mixers import AttentionSpec, MixerSpec


class Curve(Enum):
    SILU = auto()
    GELU = auto()  # the approximation by tanh
    RELU_SQUARED = auto()
    SOFT_CAP = auto()  # limit * tanh(x / limit)
    # g * sigmoid(slope * g), where g is at most `limit`. An up is clamped to that too, and gains 1.
    CLAMPED_SILU = auto()


@dataclass(frozen=True)
class Activation:
    curve: Curve
    slope: float = 1.0
    limit: float = 1.0


SILU, GELU = Activation(Curve.SILU), Activation(Curve.GELU)


@dataclass(frozen=True)
class MlpSpec:
    inner_size: int
    bias: bool = False
    # One name stands for a tensor that holds both, or without a gate for the up alone.
    gate_up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_name: str = "mlp.down_proj"
    activation: Activation = SILU
    gated: bool = True

    @classmethod
    def under(cls, name: str, inner_size: int) -> "MlpSpec":
        return cls(inner_size, False, (f"{name}.gate_proj", f"{name}.up_proj"), f"{name}.down_proj")

    @property
    def weights_per_column(self) -> int:
        return (2 + self.gated) * self.inner_size


class Scoring(Enum):
    SOFTMAX = auto()
    SIGMOID = auto()


@dataclass(frozen=True)
class RouterSpec:
    """How a token's experts are chosen and weighted.

    With sigmoid scores, experts may form equal `groups`. A group's score is the sum of its two
    best experts' scores, and only the `kept_groups` best groups are chosen from.
    """

    experts_per_token: int
    renormalise: bool  # whether the chosen experts' weights are first scaled to sum to 1
    scoring: Scoring = Scoring.SOFTMAX
    scale: float = 1.0  # of the weights
    groups: int = 1
    kept_groups: int = 1
    epsilon: float = 1e-20  # added to the sum by which the weights are renormalised


class ExpertNames(NamedTuple):
    """Whole names, since stacked tensors may lack ".weight".

    With `{expert}` in them, each expert has tensors of its own. Without, one tensor stacks all the
    experts. If `gate` and `up` name the same stack, they are its two halves, or its `alternating`
    outputs. A stack that is `transposed` has its inputs before its outputs.
    """

    router: str
    gate: str
    up: str
    down: str
    alternating: bool = False
    transposed: bool = False

    @classmethod
    def separate(
        cls, block: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
    ) -> "ExpertNames":
        gate, up, down = (f"{block}.experts.{{expert}}.{name}.weight" for name in (gate, up, down))
        return cls(f"{block}.gate.weight", gate, up, down)

    @classmethod
    def stacked(
        cls,
        block: str,
        router: str = "gate.weight",
        gate_up: str = "experts.gate_up_proj",
        down: str = "experts.down_proj",
    ) -> "ExpertNames":
        """By default as transformers 5 holds them, and saves them when asked to keep that form."""
        router, gate_up, down = (f"{block}.{name}" for name in (router, gate_up, down))
        return cls(router, gate_up, gate_up, down)

    @property
    def are_stacked(self) -> bool:
        return "{expert}" not in self.down


class Norms(NamedTuple):
    """Around a mixer or a feed-forward f, which computes x + after(f(before(x)))."""

    before: str | None = None
    after: str | None = None


class BranchNorms(NamedTuple):
    """For experts that read the residual itself, and not what the shared expert reads."""

    router: str  # whole
    before_experts: str
    after_experts: str
    after_shared: str


@dataclass(frozen=True)
class MixtureSpec:
    experts: int
    inner_size: int
    router: RouterSpec
    # The ways in which checkpoints name them, the usual one first.
    layouts: tuple[ExpertNames, ...] = (ExpertNames.separate("mlp"), ExpertNames.stacked("mlp"))
    float32_router: bool = False
    choice_bias_name: str | None = None  # whole; added to the scores for choosing, not weighting
    shared_expert: MlpSpec | None = None  # which every token passes
    shared_gate_name: str | None = None  # of a linear layer whose sigmoid weights that expert
    activation: Activation = SILU
    gated: bool = True
    bias: bool = False  # in the router and in every expert, which are then stacked
    expert_scales_name: str | None = None  # whole; a factor for each expert's weight
    norms: BranchNorms | None = None
    # The experts' inputs and outputs have its inner size, and its two layers lead there and back.
    latent: MlpSpec | None = None

    @property
    def weights_per_column(self) -> int:
        shared = self.shared_expert.weights_per_column if self.shared_expert else 0
        return (2 + self.gated) * self.inner_size * self.router.experts_per_token + shared


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec | None
    feed_forward: MlpSpec | MixtureSpec | None
    mixer_norms: Norms = Norms(before="input_layernorm")
    feed_forward_norms: Norms = Norms(before="post_attention_layernorm")
    residual_scale: float = 1.0  # of what each of the two adds
    output_scale_name: str | None = None  # whole; one value, by which the residual is scaled last

    @property
    def weights_per_column(self) -> int:
        """About how many weights a token passes, for each value of the residual."""
        return sum(part.weights_per_column for part in (self.mixer, self.feed_forward) if part)


class ModelNames(NamedTuple):
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    output: str = "lm_head"

    @classmethod
    def under(cls, name: str, output: str) -> "ModelNames":
        return cls(f"{name}.embed_tokens", f"{name}.layers", f"{name}.norm", output)


class Skipped(NamedTuple):
    """Tensors that a checkpoint may have, and that generating text does not need."""

    what: str
    prefixes: tuple[str, ...]


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_epsilon: float
    context: int  # the longest sequence that it is meant for
    tied_embeddings: bool
    dtype: str  # as config.json states it
    # As config.json states it too. Stored blocks' identities hold it even if no layer uses it.
    stated_mlp: MlpSpec
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # c, in c * tanh(logit / c)
    norm_offset: float = 0.0  # added to the weights of the norms, but not of a recurrent layer's
    layer_embedding_size: int = 0  # of a further embedding of the token, for each layer
    layouts: tuple[ModelNames, ...] = (ModelNames(),)  # the usual one first
    # Other names for tensors that `model.layers` names itself. They are whole, but lack the prefix.
    aliases: Mapping[str, str] = field(default_factory=dict)
    skipped: tuple[Skipped, ...] = ()
    notices: tuple[str, ...] = ()  # for whoever loads it

    @property
    def mixtures(self) -> list[MixtureSpec]:
        parts = (layer.feed_forward for layer in self.layers)
        return [part for part in parts if isinstance(part, MixtureSpec)]

    @property
    def has_experts(self) -> bool:
        return bool(self.mixtures)

    @property
    def attentions(self) -> dict[int, AttentionSpec]:
        """By layer."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, AttentionSpec)}

    def up_to(self, length: int) -> "ModelSpec":
        """The same model for sequences of at most this length, without windows that hold them."""
        layers = list(self.layers)
        for index, attention in self.attentions.items():
            if attention.window and attention.window >= length:
                layers[index] = replace(layers[index], mixer=replace(attention, window=None))
        return replace(self, layers=tuple(layers))
