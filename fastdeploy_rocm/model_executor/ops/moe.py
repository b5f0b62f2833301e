"""The experts' gated FFN, and the weighted sum of their rows."""

from paddle import Tensor

from .device import Device
from .library import run_op
from .linear import PANEL, PackedWeight


class PackedExperts:
    """The weights of `count` FFNs. Gate and up alternate, so that one tile holds both."""

    def __init__(self, count: int, hidden: int, width: int, device: Device | None = None) -> None:
        self.width = width
        self.gate_up = PackedWeight(2 * PANEL * -(-width // PANEL), hidden, count, device)
        self.down = PackedWeight(hidden, width, count, device)

    def tensors(self) -> list[Tensor]:
        """All that belongs to an expert, which is the first axis of each."""
        return [self.gate_up.data, self.down.data]

    def write_gate(self, rows: Tensor, first_row: int = 0, expert: int = 0) -> None:
        self.gate_up.write(rows, 2 * first_row, expert, panel_step=2)

    def write_up(self, rows: Tensor, first_row: int = 0, expert: int = 0) -> None:
        self.gate_up.write(rows, 2 * first_row + PANEL, expert, panel_step=2)

    def write_down(self, rows: Tensor, first_row: int = 0, expert: int = 0) -> None:
        self.down.write(rows, first_row, expert)


def expert_ffn(x: Tensor, ids: Tensor | None, experts: PackedExperts, sparsity: int = 0) -> Tensor:
    """bf16 [T, H] and int64 [T, K] -> bf16 [T * K, H]: `down(silu(gate(x)) * up(x))` for each pick.

    An id of -1 is no expert, and gives zeros. Without ids each token goes to expert 0. A `sparsity`
    says that only about one pick in that many has an expert, and leaves the others' rows undefined.
    """
    weights = experts.gate_up.data, experts.down.data, experts.down.device.experts_read
    return run_op("fd_expert_ffn", x, ids, *weights, experts.width, sparsity)[0]


def moe_combine(
    rows: Tensor,
    ids: Tensor,
    weights: Tensor,
    out: Tensor | None = None,
    part_ids: int = 0,
    part_rows: int = 0,
) -> Tensor:
    """bf16 [T * K, H] -> bf16 [T, H]: summed with weights in fp32, in pick order. Skips -1.

    Rows from several ranks come in parts of `part_rows`, each for a run of `part_ids` ids. With
    both 1, the ids number the rows.
    """
    return run_op("fd_combine", rows, ids, weights, out, part_ids, part_rows)[0]
