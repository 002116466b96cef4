"""On a CPU, whether to record a step's own number of nodes or to pad it to a more common one.

Padding costs a little at every step, and a recording costs a lot once. So a size is padded until
that has cost as much as recording it would. Nothing is timed, so that a run can be repeated.
"""

from collections import Counter

from nanolook.config import ModelConfig

RECORDING = 85_000_000  # multiply-adds that take as long as recording one layer, on two cores


class Padding:
    def __init__(self, config: ModelConfig) -> None:
        queries_and_kv = 2 * (config.num_attention_heads + config.kv_heads) * config.head_size
        per_node = config.hidden_size * (queries_and_kv + 3 * config.intermediate_size)
        self.budget = RECORDING / per_node  # nodes
        self.wasted = Counter[tuple[int, int]]()  # nodes, by batch size and unpadded size

    def spare_nodes(self, batch: int, nodes: int, may_pad_to: int) -> int:
        spare = max(may_pad_to - nodes, 0)
        self.wasted[batch, nodes] += batch * spare
        return spare if self.wasted[batch, nodes] <= self.budget else 0
