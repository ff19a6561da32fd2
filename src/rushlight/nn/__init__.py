"""Layers on the IR, which model families share. Activations are f32 `[T, channels]`, a row for each token."""

from rushlight.nn.attention import attention, heads, shared_attention
from rushlight.nn.batch import Batch
from rushlight.nn.experts import Routing, expert_linear, gated_experts, read_experts, route, router
from rushlight.nn.layers import embedding, gain, gated_mlp, linear, linears, lm_head, rms_norm
from rushlight.nn.recurrent import gated_delta_rule, short_convolution
from rushlight.nn.rope import Rope, read_rope
from rushlight.nn.weights import Weights
