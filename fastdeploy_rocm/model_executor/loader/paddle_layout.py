"""Shows a checkpoint in ERNIE's -Paddle layout as if it were in the Hugging Face one.

That layout has the prefix `ernie.`, stores matrices as [inputs, outputs], and fuses projections.
A checkpoint may have any of the three without the others.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from .stored import StoredTensor

Shape = tuple[int, ...]

# The gate comes first, despite the name.
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}


def from_either_layout(
    stored: Mapping[str, StoredTensor], wanted: Mapping[str, Shape]
) -> dict[str, StoredTensor]:
    """The tensors under the `wanted` names. Those that match none are only given the prefix."""
    names = {name: _members(name) for name in stored}
    matrices = {
        name: (sum(wanted[each][0] for each in members), wanted[members[0]][1])
        for name, members in names.items()
        if all(each in wanted and _is_linear(each, wanted[each]) for each in members)
    }
    transposed = _is_transposed([(stored[name].shape, shape) for name, shape in matrices.items()])
    seen: dict[str, StoredTensor] = {}
    for name, members in names.items():
        tensor = stored[name]
        if name in matrices:
            whole, sizes = matrices[name], [wanted[each][0] for each in members]
            # A tied head is the embedding stored again, so it need not be transposed.
            is_embedding = name == "lm_head.weight" and tensor.shape == whole != whole[::-1]
            views = _split(tensor, whole, members, sizes, transposed and not is_embedding)
        else:
            views = [replace(tensor, name=_prefixed(name))]
        for view in views:
            if seen.setdefault(view.name, view) is not view:
                raise ValueError(f"the checkpoint holds tensor '{view.name}' again in '{name}'")
    return seen


def _prefixed(name: str) -> str:
    return "model." + name.removeprefix("ernie.") if name.startswith("ernie.") else name


def _members(name: str) -> list[str]:
    name = _prefixed(name)
    for fused, members in _FUSED.items():
        if f".{fused}." in name:
            return [name.replace(fused, member) for member in members]
    return [name]


def _is_linear(name: str, shape: Shape) -> bool:
    return len(shape) == 2 and name.endswith(".weight") and "embed_tokens" not in name


def _is_transposed(shapes: list[tuple[Shape, Shape]]) -> bool:
    """Takes (stored, wanted) pairs. Most of them decide, so that an error names the odd one out."""
    if shapes and all(found == wanted == wanted[::-1] for found, wanted in shapes):
        raise ValueError("the checkpoint's layout cannot be told, since every matrix is square")
    return sum((found == wanted[::-1]) - (found == wanted) for found, wanted in shapes) > 0


def _split(
    tensor: StoredTensor, whole: Shape, names: list[str], sizes: list[int], transposed: bool
) -> list[StoredTensor]:
    expected = whole[::-1] if transposed else whole
    if tensor.shape != expected:
        raise ValueError(
            f"tensor '{tensor.name}' has shape {list(tensor.shape)}, "
            f"but config.json and the other matrices imply {list(expected)}"
        )
    return [
        replace(
            tensor,
            name=name,
            shape=(size, whole[1]),
            source=replace(tensor.source, first_row=first, transposed=transposed),
        )
        for name, size, first in zip(names, sizes, accumulate([0, *sizes]), strict=False)
    ]
