"""Parses llvm-objdump's AMDGPU listings, and finds the loops in them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Edges = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Instruction:
    address: int
    name: str
    operands: str

    def __str__(self) -> str:
        return f"{self.name} {self.operands}"

    @property
    def is_matrix(self) -> bool:
        return self.name.startswith(("v_mfma", "v_wmma"))

    @property
    def written(self) -> set[str]:
        stores = re.search("store|ds_write", self.name)
        return set() if stores else vector_registers(self.operands.partition(",")[0])

    @property
    def read(self) -> set[str]:
        return vector_registers(self.operands.partition(",")[2])

    @property
    def branch_target(self) -> int | None:
        if not self.name.startswith(("s_branch", "s_cbranch")):
            return None
        # A signed 16-bit count of words from the next instruction, printed unsigned.
        words = (int(self.operands, 0) + 0x8000) % 0x10000 - 0x8000
        return self.address + 4 + 4 * words


def vector_registers(operands: str) -> set[str]:
    registers = set(re.findall(r"\b[va]\d+\b", operands))
    for file, first, last in re.findall(r"\b([va])\[(\d+):(\d+)\]", operands):
        registers |= {f"{file}{index}" for index in range(int(first), int(last) + 1)}
    return registers


def parse_listing(listing: str) -> dict[str, list[Instruction]]:
    """The code of each symbol. The halves of a dual instruction become two, at one address."""
    symbols: dict[str, list[Instruction]] = {}
    code: list[Instruction] = []
    for line in listing.splitlines():
        if label := re.fullmatch(r"[0-9a-f]+ <(.+)>:", line):
            code = symbols[label[1]] = []
        elif found := re.match(r"\s+(\S.*?)// ([0-9A-F]+):", line):
            for half in found[1].split("::"):
                name, _, operands = half.strip().partition(" ")
                code.append(Instruction(int(found[2], 16), name, operands.strip()))
    return symbols


def control_flow(code: Sequence[Instruction]) -> Edges:
    index_at = {each.address: index for index, each in reversed(list(enumerate(code)))}
    edges: dict[int, list[int]] = {index: [] for index in range(len(code))}
    for index, each in enumerate(code):
        if each.name not in ("s_branch", "s_endpgm") and index + 1 < len(code):
            edges[index].append(index + 1)
        if (target := each.branch_target) is not None:
            edges[index].append(index_at[target])
    return edges


def reached_from(start: int, edges: Edges, within: set[int]) -> set[int]:
    reached, waiting = set(), [start]
    while waiting:
        for index in edges[waiting.pop()]:
            if index in within and index not in reached:
                reached.add(index)
                waiting.append(index)
    return reached


def innermost_loop(code: Sequence[Instruction], index: int) -> list[int]:
    """The indices of the innermost loop around code[index]; none if it is in no loop.

    A backward branch need not close a loop, as the compiler moves cold blocks to the end.
    """
    forward = control_flow(code)
    backward: dict[int, list[int]] = {each: [] for each in forward}
    for source, targets in forward.items():
        for target in targets:
            backward[target].append(source)

    loop: set[int] = set()
    within = set(forward)
    while index in (ahead := reached_from(index, forward, within)):
        loop = ahead & reached_from(index, backward, within)
        # Without its entry a loop falls apart into the loops nested in it.
        entries = [each for each in loop if not loop.issuperset(backward[each])]
        within = loop - {min(entries or loop)}
    return sorted(loop)
