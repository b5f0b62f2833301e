"""The experts' gated FFN, and the weighted sum of their rows."""

from paddle import Tensor

from .coding import BF16, Coding
from .device import Device
from .library import run_op
from .linear import PANEL, PackedWeight


class PackedExperts:
    """The weights of `count` FFNs. Gate and up alternate, so that one tile holds both."""

    def __init__(
        self,
        count: int,
        hidden: int,
        width: int,
        device: Device | None = None,
        gate_up: Coding = BF16,
        down: Coding = BF16,
    ) -> None:
        self.width = width
        self.gate_up = PackedWeight(2 * PANEL * -(-width // PANEL), hidden, count, device, gate_up)
        self.down = PackedWeight(hidden, width, count, device, down)

    def tensors(self) -> list[Tensor]:
        """All that the experts consist of, scales included: contiguous [count, ...] each."""
        return [self.gate_up.data, self.down.data]

    def write_gate(
        self, rows: Tensor, first_row: int = 0, expert: int = 0, scales: Tensor | None = None
    ) -> None:
        self.gate_up.write(rows, 2 * first_row, expert, 2, scales)

    def write_up(
        self, rows: Tensor, first_row: int = 0, expert: int = 0, scales: Tensor | None = None
    ) -> None:
        self.gate_up.write(rows, 2 * first_row + PANEL, expert, 2, scales)

    def write_down(
        self, rows: Tensor, first_row: int = 0, expert: int = 0, scales: Tensor | None = None
    ) -> None:
        self.down.write(rows, first_row, expert, 1, scales)


def expert_ffn(x: Tensor, ids: Tensor | None, experts: PackedExperts, sparsity: int = 0) -> Tensor:
    """bf16 [T, H] and int64 [T, K] -> bf16 [T * K, H]: `down(silu(gate(x)) * up(x))` for each pick.

    An id of -1 is no expert, and gives zeros. Without ids each token goes to expert 0. A `sparsity`
    says that only about one pick in that many has an expert, and leaves the others' rows undefined.
    """
    weights = *experts.tensors(), experts.down.device.experts_read
    codings = experts.gate_up.coding.attribute, experts.down.coding.attribute
    return run_op("fd_expert_ffn", x, ids, *weights, experts.width, sparsity, *codings)[0]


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
