"""A mixture of experts, in place of an MLP. Between `route` and `combine`, a row is a token at one expert."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from rushlight import ir
from rushlight.checkpoints.settings import Settings
from rushlight.core import expr
from rushlight.ir import Value, weights
from rushlight.ir.experts import GroupedLinear, RouteTokens, count_of_experts, expert_of_rows
from rushlight.ir.graph import Node
from rushlight.nn.weights import Weights

# A token's scores must fit the smallest workgroup memory, and the sum of its experts one shader.
_MOST_EXPERTS, _MOST_CHOSEN = 1024, 64


@dataclass(frozen=True)
class Routing:
    weights: Value
    """`[T, top_k]`, best first. A family with a rule of its own may replace them."""
    rows: Value
    """`[T, top_k]`: the row of each choice."""
    tokens: Value
    """`[T * top_k]`: the token of each row."""
    groups: Value

    @property
    def count(self) -> int:
        return count_of_experts(self.groups, self.tokens.shape[0])

    @property
    def experts(self) -> Value:
        """`[T * top_k]`: the expert of each row."""
        return expert_of_rows(self.groups, self.tokens.shape[0])

    @property
    def chosen(self) -> Value:
        """`[T, top_k]`: each token's experts."""
        return ir.take(self.experts, self.rows, checked=False)

    def dispatch(self, x: Value) -> Value:
        """From a row for each token to a row for each choice."""
        return ir.take(x, self.tokens, checked=False)

    def combine(self, y: Value) -> Value:
        """The weighted sum of each token's rows."""
        terms = (
            ir.take(y, ir.select(self.rows, 1, rank), checked=False) * ir.narrow(self.weights, 1, rank, 1)
            for rank in range(expr.upper(self.rows.shape[1]))
        )
        return reduce(add, terms)


def read_experts(config: Settings, count: str, top_k: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many experts a layer has and how many a token uses, from the settings with these names."""
    experts = config.count(count, most=_MOST_EXPERTS)
    return experts, config.count(top_k, most=min(experts, _MOST_CHOSEN))


def router(w: Weights, x: Value, experts: int, *, bias: bool = False) -> Value:
    """Its weight stays f32, since a small error in a score can send a token to another expert."""
    scores = ir.linear(x, w.array("weight", experts, expr.upper(x.shape[1])))
    return scores + w.array("bias", experts) if bias else scores


def route(scores: Value, top_k: int, *, renormalize: bool = True) -> Routing:
    """The weights are the softmax of `scores [T, E]`: over the chosen ones alone, if `renormalize`."""
    return Routing(*Node(RouteTokens(top_k, renormalize), [scores]).outputs)


def expert_linear(w: Weights, x: Value, routing: Routing, out_features: int, *, bias: bool = False) -> Value:
    """Each row through its own expert's part of `weight [E, out_features, K]`."""
    y = GroupedLinear(range(routing.count))(x, _matrices(w, x, routing, out_features), routing.groups)
    if bias:
        y = y + ir.take(w.array("bias", routing.count, out_features), routing.experts, checked=False)
    return y


def gated_experts(
    w: Weights, x: Value, routing: Routing, intermediate_size: int, activation: str = "silu"
) -> Value:
    """The weighted sum of each token's gated MLPs. Gate and up may be stored apart, or as `gate_up_proj`."""
    rows, experts = routing.dispatch(x), range(routing.count)
    gated = GroupedLinear(experts, gated=True, activation=activation)
    if "weight" in w["gate_up_proj"]:
        both = _matrices(w["gate_up_proj"], x, routing, 2 * intermediate_size)
        hidden = replace(gated, paired=True)(rows, both, routing.groups)
    else:
        halves = [_matrices(w[name], x, routing, intermediate_size) for name in ("gate_proj", "up_proj")]
        if all(map(weights.is_weight, halves)) and weights.form(halves[0]) == weights.form(halves[1]):
            hidden = gated(rows, weights.stack(halves), routing.groups)
        else:
            gate, up = (GroupedLinear(experts)(rows, half, routing.groups) for half in halves)
            hidden = ir.activate(activation, gate) * up
    return routing.combine(expert_linear(w["down_proj"], hidden, routing, expr.upper(x.shape[1])))


def _matrices(w: Weights, x: Value, routing: Routing, out_features: int) -> Value:
    return w.matrix("weight", routing.count, out_features, expr.upper(x.shape[1]))
