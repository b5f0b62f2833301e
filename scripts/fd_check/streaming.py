"""Follows loaded data through the loops that stream weights."""

import re
from collections.abc import Sequence

from fd_check.assembly import Instruction, innermost_loop

Loop = Sequence[Instruction]

MEMORY_LOAD = re.compile(r"(global|buffer|flat|scratch)_load_")
VECTOR_LOAD = re.compile(r".*_(load|read)_(dwordx4|b128)$")
# As gfx90a and gfx11, gfx942 and gfx950, and gfx12 spell it.
NONTEMPORAL = re.compile(r"\b(slc|nt|TH_LOAD_NT)\b")
# These carry whole words between registers and lanes. Listing what is harmless leaves no way to
# convert unnoticed, of which there are many: v_cvt, shifts, masks, v_perm, 16-bit moves.
MOVE = re.compile(
    r"(v_(dual_)?(mov|cndmask)_b(32|64)|v_pk_mov_b32|v_accvgpr_(read|write|mov)_b32"
    r"|v_permlane\w+_b32|ds_(b?permute|swizzle)_b32)(_e32|_e64)?(_dpp)?$"
)


def loads_weights(instruction: Instruction) -> bool:
    return bool(VECTOR_LOAD.match(instruction.name) and NONTEMPORAL.search(instruction.operands))


def main_loops(code: Sequence[Instruction]) -> list[Loop]:
    """The innermost loops around nontemporal 16-byte loads."""
    loops: list[list[int]] = []
    for index, instruction in enumerate(code):
        if loads_weights(instruction) and not any(index in loop for loop in loops):
            loops.append(innermost_loop(code, index))
    return [[code[index] for index in loop] for loop in loops if loop]


def conversions(loop: Loop) -> list[Instruction]:
    """What computes on loaded vectors, other than the matrix unit."""
    loaded: set[str] = set()
    found = []
    # Twice round, for data that is loaded an iteration ahead.
    for instruction in [*loop, *loop]:
        reads_data, moves = bool(instruction.read & loaded), MOVE.match(instruction.name)
        loaded -= instruction.written
        if VECTOR_LOAD.match(instruction.name) or (reads_data and moves):
            loaded |= instruction.written
        elif reads_data and instruction.name.startswith("v_") and not instruction.is_matrix:
            found.append(instruction)
    return list(dict.fromkeys(found))


def loads_left_by(instruction: Instruction) -> int | None:
    """How many loads may still be in flight after a wait for loads."""
    if instruction.name == "s_wait_loadcnt":
        return int(instruction.operands, 0)
    if instruction.name == "s_wait_loadcnt_dscnt":
        return int(instruction.operands, 0) >> 8
    found = re.search(r"vmcnt\((\d+)\)", instruction.operands)
    return int(found[1]) if found else None


def loads_in_flight(loop: Loop) -> int:
    """The most weight loads that are in flight at once with each one, for the worst of them."""
    code = [*loop] * 3  # the middle round has the steady state on both sides
    pending: list[int] = []  # loads return in order
    peaks: dict[int, int] = {}
    for index, instruction in enumerate(code):
        if MEMORY_LOAD.match(instruction.name):
            pending.append(index)
            weights = [each for each in pending if loads_weights(code[each])]
            peaks |= {each: max(peaks.get(each, 0), len(weights)) for each in weights}
        elif (left := loads_left_by(instruction)) is not None:
            del pending[: max(0, len(pending) - left)]
    return min(peak for index, peak in peaks.items() if index // len(loop) == 1)
