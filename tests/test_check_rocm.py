"""The parsing and the rules of scripts/check_rocm.py, on listings that need no toolchain."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from fd_build import hip, host
from fd_check import occupancy, rules, streaming, toolchain
from fd_check.assembly import Instruction, parse_listing
from fd_check.code_object import Kernel, parse_kernels
from fd_check.launches import Launch, parse_launches

MFMA = "v_mfma_f32_16x16x16_bf16 v[0:3], v[20:21], v[8:9], v[0:3]"
WAIT = "s_waitcnt vmcnt(0)"
SHIFT = "v_lshlrev_b32_e32 v60, 16, v21"


def assemble(*lines: str) -> list[Instruction]:
    """Reads the lines as llvm-objdump would print them, with `name:` for a branch's target."""
    labels: dict[str, int] = {}
    texts: list[str] = []
    for line in lines:
        if line.endswith(":"):
            labels[line[:-1]] = len(texts)
        else:
            texts.append(line)
    listing = ["0000000000001000 <kernel>:"]
    for index, text in enumerate(texts):
        name, _, target = text.partition(" ")
        if target in labels:
            text = f"{name} {(labels[target] - index - 1) % 0x10000}"
        listing.append(f"\t{text:<58}// {0x1000 + 4 * index:012X}: BF800000")
    return parse_listing("\n".join(listing))["kernel"]


def loads(count: int, first: int = 20, form: str = "dwordx4 {}, v[4:5], off nt") -> list[str]:
    starts = range(first, first + 4 * count, 4)
    return ["global_load_" + form.format(f"v[{start}:{start + 3}]") for start in starts]


def looping(*body: str) -> list[Instruction]:
    return assemble("s_nop 0", "loop:", *body, "s_cbranch_scc0 loop", "s_endpgm")


SKINNY = Kernel(
    arch="gfx942",
    name="SkinnyGemm<1, true>",
    vgprs=64,
    sgprs=40,
    lds=0,
    threads=256,
    wave=64,
    spills=0,
    scratch=0,
    dynamic_stack=False,
    code=looping(*loads(4), WAIT, MFMA),
)


def complaints(**changes: Any) -> str:
    return "\n".join(rules.check_kernel(replace(SKINNY, **changes)))


NOTES = """\
amdhsa.kernels:
  - .agpr_count:     4
    .args:
      - .name:           kernel
        .size:           40
    .group_segment_fixed_size: 14336
    .language_version:
      - 2
    .max_flat_workgroup_size: 512
    .name:           _ZN2fd3gpu3runINS0_10SkinnyGemmILi2ELb1EEEEEvT_
    .private_segment_fixed_size: 20
    .sgpr_count:     46
    .sgpr_spill_count: 2
    .uses_dynamic_stack: true
    .vgpr_count:     68
    .vgpr_spill_count: 5
    .wavefront_size: 32
amdhsa.version:
  - 1
"""
LISTING = """\
000000000001f400 <_ZN2fd3gpu3runINS0_10SkinnyGemmILi2ELb1EEEEEvT_>:
\tv_dual_mov_b32 v7, v8 :: v_dual_mov_b32 v6, v9// 00000001F400: CA100108 07060108
\ts_cbranch_scc0 65533                          // 00000001F408: BF84FFFD <_ZN2fd3gpu3runI>
\t\t...
"""


def test_a_code_object_is_read() -> None:
    code = [
        Instruction(0x1F400, "v_dual_mov_b32", "v7, v8"),
        Instruction(0x1F400, "v_dual_mov_b32", "v6, v9"),
        Instruction(0x1F408, "s_cbranch_scc0", "65533"),
    ]
    assert parse_kernels("gfx1100", NOTES, LISTING) == [
        Kernel("gfx1100", "SkinnyGemm<2, true>", 68, 46, 14336, 512, 32, 7, 20, True, code)
    ]
    assert code[2].branch_target == 0x1F400


def test_launches_are_read() -> None:
    output = "_ZN2fd3gpu3runINS0_7PermuteEEEvT_ 1 256\n"
    assert parse_launches(output) == [Launch("Permute", 1, 256)]
    assert parse_launches("") == []


def test_a_good_kernel_passes() -> None:
    assert complaints() == ""


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"spills": 1}, "spills 1 registers"),
        ({"scratch": 16}, "16 bytes of scratch"),
        ({"dynamic_stack": True}, "stack of unknown size"),
    ],
)
def test_no_kernel_may_leave_its_registers(change: dict[str, Any], complaint: str) -> None:
    assert complaint in complaints(name="Sample", **change)


@pytest.mark.parametrize("name", ["TiledGemm<8>", "Attention<64>", "LatentAttentionDecode"])
def test_matrix_kernels_need_the_matrix_unit_and_two_waves(name: str) -> None:
    assert complaints(name=name, vgprs=256, lds=32 << 10) == ""
    assert "no matrix instructions" in complaints(name=name, code=assemble("s_endpgm"))
    assert "1 waves per SIMD" in complaints(name=name, vgprs=257)
    assert "1 waves per SIMD" in complaints(name=name, lds=(32 << 10) + 1)


def test_other_kernels_need_neither() -> None:
    assert complaints(name="Router<8>", vgprs=512, code=assemble("s_endpgm")) == ""


@pytest.mark.parametrize(
    ("change", "threads", "waves"),
    [
        ({}, 256, 8),
        ({"sgprs": 102}, 256, 7),
        ({"vgprs": 170}, 256, 2),  # rounded up to 176
        ({"vgprs": 168}, 512, 2),  # 3 would fit, but not as whole workgroups
        ({"lds": 64 << 10}, 64, 0.25),
        ({"lds": 64 << 10, "arch": "gfx950"}, 256, 2),
        ({"vgprs": 256, "arch": "gfx1100", "wave": 32}, 128, 5),
        ({"lds": 64 << 10, "arch": "gfx1201", "wave": 32}, 256, 4),
    ],
)
def test_occupancy(change: dict[str, Any], threads: int, waves: float) -> None:
    assert occupancy.waves_per_simd(replace(SKINNY, **change), threads) == waves


def test_every_target_has_limits() -> None:
    assert tuple(occupancy.LIMITS) == hip.ARCHS


@pytest.mark.parametrize(
    "conversion",
    [
        [SHIFT],
        ["v_and_b32_e32 v60, 0xffff0000, v35"],
        ["v_perm_b32 v60, v61, v20, s4"],
        ["v_cvt_f32_bf16_e32 v60, v20"],
        ["v_mov_b16_e32 v60.h, v20.l"],
        ["v_mov_b32_sdwa v60, v20 dst_sel:WORD_1 src0_sel:WORD_0"],
        ["v_dual_mov_b32 v61, v1 :: v_dual_lshlrev_b32 v60, 16, v21"],
        ["v_accvgpr_write_b32 a0, v20", "v_accvgpr_read_b32 v21, a0", SHIFT],
        ["v_cndmask_b32_e64 v61, v1, v20, s0", "v_lshlrev_b32_e32 v60, 16, v61"],
        [*loads(1, 8, "dwordx4 {}, v[6:7], off"), WAIT, "v_lshlrev_b32_e32 v60, 16, v8"],
    ],
)
def test_a_conversion_in_the_main_loop_fails(conversion: list[str]) -> None:
    assert "converts" in complaints(code=looping(*loads(4), WAIT, *conversion, MFMA))


def test_a_conversion_of_the_last_iterations_data_fails() -> None:
    assert "converts" in complaints(code=looping(WAIT, SHIFT, MFMA, *loads(4)))


def test_a_conversion_in_a_block_moved_out_of_line_fails() -> None:
    loop = ["loop:", *loads(4), WAIT, "s_cbranch_scc1 cold", "back:", MFMA, "s_cbranch_scc0 loop"]
    assert "converts" in complaints(
        code=assemble(*loop, "s_endpgm", "cold:", SHIFT, "s_branch back")
    )


def test_addresses_and_moves_are_not_conversions() -> None:
    address = ["v_mov_b32_e32 v21, s3", SHIFT, "v_lshl_add_u64 v[4:5], s[4:5], 1, v[6:7]"]
    trade = ["v_permlanex16_b32 v20, v20, s8, 0xfedcba98", "v_cndmask_b32_e64 v8, v20, v24, s0"]
    assert complaints(code=looping(*address, *loads(4), WAIT, *trade, MFMA)) == ""


def test_the_tail_may_convert_even_if_an_outer_loop_holds_both() -> None:
    main = ["loop:", *loads(4), WAIT, MFMA, "s_cbranch_scc0 loop"]
    tail = ["tail:", *loads(1, form="dwordx4 {}, v[4:5], off"), WAIT, SHIFT, "s_cbranch_scc0 tail"]
    outer = ["s_nop 0", "outer:", "s_nop 0", *main, *tail, "s_cbranch_scc0 outer", "s_endpgm"]
    assert complaints(code=assemble(*outer)) == ""


@pytest.mark.parametrize(
    "code",
    [
        looping(*loads(4, form="dwordx4 {}, v[4:5], off"), WAIT, MFMA),
        looping(*loads(4, form="dwordx2 {}, v[4:5], off nt"), WAIT, MFMA),
        assemble("s_branch end", "cold:", *loads(4), MFMA, "s_endpgm", "end:", "s_branch cold"),
    ],
)
def test_a_skinny_gemm_without_a_main_loop_fails(code: list[Instruction]) -> None:
    assert "has no loop" in complaints(code=code)


def test_the_main_loop_must_multiply_bf16() -> None:
    in_float = "v_mfma_f32_16x16x4_f32 v[0:3], v20, v8, v[0:3]"
    assert "no bf16 matrix" in complaints(code=looping(*loads(4), WAIT, in_float))


@pytest.mark.parametrize(
    ("form", "wait"),
    [
        ("dwordx4 {}, v[4:5], off glc slc", WAIT),
        ("dwordx4 {}, v[4:5], off nt", "s_waitcnt vmcnt(0) lgkmcnt(0)"),
        ("b128 {}, v[4:5], off slc dlc", WAIT),
        ("b128 {}, v[4:5], off th:TH_LOAD_NT", "s_wait_loadcnt 0x0"),
        ("b128 {}, v[4:5], off th:TH_LOAD_NT", "s_wait_loadcnt_dscnt 0x3"),
    ],
)
def test_four_weight_loads_must_be_in_flight(form: str, wait: str) -> None:
    four, three = loads(4, form=form), loads(3, form=form)
    assert complaints(code=looping(*four, wait, MFMA)) == ""
    assert "3 weight loads in flight" in complaints(code=looping(*three, wait, MFMA))


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ([*loads(1), WAIT] * 8, 1),
        ([*loads(6), WAIT, *loads(2), WAIT], 2),
        ([*loads(2), *loads(6, 40, "dwordx4 {}, v[6:7], off"), WAIT], 2),
        ([*loads(2), "s_waitcnt lgkmcnt(0)", *loads(2, 40), WAIT], 4),
        ([*loads(2), "s_waitcnt vmcnt(2)", *loads(2, 40), "s_waitcnt vmcnt(2)"], 4),
    ],
)
def test_loads_in_flight(body: list[str], count: int) -> None:
    (loop,) = streaming.main_loops(looping(*body))
    assert streaming.loads_in_flight(loop) == count


def test_a_rename_does_not_escape_the_rules() -> None:
    attention = replace(SKINNY, name="Attention<64>")
    assert not list(rules.check_target("gfx942", [SKINNY, attention]))
    assert "no kernel has SkinnyGemm" in next(rules.check_target("gfx942", [attention]))
    assert "no kernel has Attention" in next(rules.check_target("gfx942", [SKINNY]))


def test_every_gemm_of_a_case_must_fill_the_gpu() -> None:
    def check(*launches: Launch) -> str:
        return "\n".join(rules.check_launches("case", launches, [replace(SKINNY, lds=16 << 10)]))

    full, other = Launch(SKINNY.name, 304, 128), Launch("Permute", 1, 256)
    assert check(other, full) == ""
    assert "303 workgroups" in check(full, replace(full, workgroups=303))
    assert "1 waves per SIMD" in check(replace(full, threads=64))
    assert "no GEMM" in check(other)


def test_a_missing_installer_is_named(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=r"apt-get was not found.*clang-22"):
        toolchain.install_clang()
    with pytest.raises(SystemExit, match="micromamba was not found"):
        toolchain.install_libraries(tmp_path)


def test_the_headers_are_fetched_once(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    downloads = []

    def download(command: list[str]) -> None:
        downloads.append(command)
        with zipfile.ZipFile(Path(command[command.index("-d") + 1], "a.whl"), "w") as wheel:
            wheel.writestr(f"{toolchain.HEADERS_IN_WHEEL}/hip/hip_runtime.h", "")

    monkeypatch.setattr(host, "run", download)
    for _ in range(2):
        assert (toolchain.install_headers(tmp_path) / "include/hip/hip_runtime.h").exists()
    assert len(downloads) == 1
