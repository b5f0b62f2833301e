"""Runs the benchmarks of a build of llama.cpp, or of one of its forks."""

import argparse
import json
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

TOO_MANY_SEQUENCES = "exceeds the maximum of"


@dataclass(frozen=True)
class Peer:
    name: str
    folder: Path

    @classmethod
    def parse(cls, text: str) -> "Peer":
        name, _, folder = text.partition("=")
        if not (Path(folder) / "llama-bench").is_file():
            raise argparse.ArgumentTypeError(
                f"expected NAME=FOLDER, with llama-bench in it: {text}"
            )
        return cls(name, Path(folder).resolve())

    def _run(self, program: str, *words: object, may_fail_with: str | None = None) -> str:
        command = [str(word) for word in (self.folder / program, *words)]
        with TemporaryDirectory() as folder:  # a peer may leave a log where it runs
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode and (may_fail_with is None or may_fail_with not in result.stderr):
            raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
        return result.stdout + result.stderr  # forks differ in where they print

    @cached_property
    def _repacks(self) -> bool:
        return "-rtr" in self._run("llama-bench", "--help", may_fail_with="")

    def alone(self, gguf: Path, threads: int, flash: bool, prompt: int, new: int) -> float:
        """Tokens/s for a prompt, or else for new tokens without one."""
        words: list[object] = ["-m", gguf.resolve(), "-t", threads, "-p", prompt, "-n", new]
        words += ["-fa", int(flash), "-r", 2, "-o", "json", *["-rtr", 1] * self._repacks]
        output = self._run("llama-bench", *words)
        results, _ = json.JSONDecoder().raw_decode(output, output.index("[\n"))
        return max(results[0]["samples_ts"])

    def batch(
        self,
        gguf: Path,
        threads: int,
        flash: bool,
        sequences: int,
        prompt: int,
        new: int,
        rounds: int = 1,
    ) -> dict[str, float]:
        """The best tokens/s of each phase; none if the peer cannot run so many sequences."""
        words: list[object] = ["-m", gguf.resolve(), "-t", threads, "-npp", prompt, "-ntg", new]
        words += ["-c", max(4096, sequences * (prompt + new) + 256)]
        words += ["-npl", ",".join([str(sequences)] * rounds)]
        words += ["-fa", "on" if flash else "off", *["-rtr"] * self._repacks]
        output = self._run("llama-batched-bench", *words, may_fail_with=TOO_MANY_SEQUENCES)
        if TOO_MANY_SEQUENCES in output:
            return {}
        lines = output.splitlines()
        header, _, *rows = (line.split("|") for line in lines if line.startswith("|"))
        names = [cell.strip() for cell in header]
        columns = {"prefill": names.index("S_PP t/s"), "decode": names.index("S_TG t/s")}
        return {phase: max(float(row[i]) for row in rows) for phase, i in columns.items()}
