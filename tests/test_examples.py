"""The examples, links and paths in README.md and docs/."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from textwrap import dedent
from unittest import mock

import pytest
from tiny import edit_json, edit_tensors

from fastdeploy_rocm.entrypoints.openai import peer_flags
from fastdeploy_rocm.model_executor.models import FAMILIES

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SHELL = "sh", "bash"
SERVER_MODULE = "fastdeploy_rocm.entrypoints.openai.api_server"
# The first calls that load, listen or connect. A command reaches one with its settings validated.
WORK = [
    "engine.ranks.meeting.follows",
    "entrypoints.llm.follows",
    "entrypoints.client.Client.__init__",
    "eplb.load_file.LoadFile.read",
    "eplb.trace.read_trace",
    "model_executor.ops.find_gpu",
    "worker.dry_run.dry_run",
]


def blocks(text, *languages):
    return [dedent(code) for language, code in FENCE.findall(text) if language in languages]


def pages_with(*languages):
    return [page for page in PAGES if blocks(page.read_text(), *languages)]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def commands(text):
    """The words of each command in the shell blocks."""
    for line in "".join(blocks(text, *SHELL)).replace("\\\n", " ").splitlines():
        for command in line.split(" && "):
            if words := shlex.split(command, comments=True):
                yield words


def fastdeploy_commands(text):
    for words in commands(text):
        if SERVER_MODULE in words:
            yield ["serve", *words[words.index(SERVER_MODULE) + 1 :]]
        elif "fastdeploy" in words:
            yield words[words.index("fastdeploy") + 1 :]


class Validated(Exception):
    pass


@pytest.fixture
def refusals(cli, monkeypatch):
    """Gives the errors of a page's commands, each stopped before it does any work."""
    monkeypatch.chdir(ROOT)
    patches = [mock.patch(f"fastdeploy_rocm.{name}", side_effect=Validated) for name in WORK]
    for patch in patches:  # all are imported first, or a module would keep another's stand-in
        patch.getter()
    for patch in patches:
        patch.start()

    def errors(text):
        for words in fastdeploy_commands(text):
            with suppress(Validated):
                status, _, error = cli(*words)
                if status:
                    yield f"{shlex.join(words)}: {error}"

    yield lambda text: list(errors(text))
    for patch in patches:
        patch.stop()


@cache
def source_paths():
    folders = "configs", "custom_ops", "fastdeploy_rocm", "scripts", "tests"
    paths = [*ROOT.iterdir(), *(path for name in folders for path in (ROOT / name).rglob("*"))]
    return [f"/{path.relative_to(ROOT)}" for path in paths]


def missing_paths(text):
    """A source file or folder in backticks may be given by the end of its path."""
    for name in re.findall(r"`(\w[\w/]*(?:\.py|\.cc|\.cu|\.h|/))`", FENCE.sub("", text)):
        is_installed = name == "paddle_custom_device/"
        if not (is_installed or any(p.endswith(f"/{name.rstrip('/')}") for p in source_paths())):
            yield name
    for name in re.findall(r"(?<![\w/])(?:configs|custom_ops|scripts|tests)/[\w/.-]*\w", text):
        if not (ROOT / name).exists():
            yield name


def unknown_script_flags(text):
    for words in commands(text):
        for index, word in enumerate(words):
            if re.fullmatch(r"scripts/\w+\.py", word):
                source = (ROOT / word).read_text()
                flags = (flag for flag in words[index:] if flag.startswith("--"))
                yield from (f"{word} {flag}" for flag in flags if f'"{flag}"' not in source)


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(text, page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", text)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def as_qwen2(llama):
    def drop_output_biases(tensors):
        for name in [name for name in tensors if name.endswith("o_proj.bias")]:
            del tensors[name]

    edit_tensors(llama, drop_output_biases)
    edit_json(llama / "config.json", ["attention_bias"], architectures=["Qwen2ForCausalLM"])
    return llama


@each_page(pages_with("python"))
def test_python_blocks_run(page, tiny, llama_copy, request):
    """A page's blocks are one script."""
    model = as_qwen2(llama_copy) if page.name == "extending.md" else tiny["tiny_glm4_moe"]
    names = {}
    with mock.patch.dict(FAMILIES):
        for number, code in enumerate(blocks(page.read_text(), "python"), 1):
            code = re.sub(r'(LLM\(\s*(?:model=)?)"[^"]+"', rf'\1"{model}"', code)
            if "http://localhost:8000" in code:
                code = code.replace("http://localhost:8000", request.getfixturevalue("server").url)
            compiled = compile(code, f"{page.name}, block {number}", "exec")
            if not re.search(r"^\w+ = \.\.\.", code, re.MULTILINE):  # an outline
                exec(compiled, names)


@each_page(pages_with(*SHELL))
def test_commands_are_accepted(page, refusals):
    assert refusals(page.read_text()) == []
    assert list(unknown_script_flags(page.read_text())) == []


def test_the_readmes_chat_answers(cli):
    words = next(words for words in fastdeploy_commands(README.read_text()) if words[0] == "chat")
    words[words.index("--model") + 1] = "MODEL"
    status, answer, error = cli(*words, "--seed", 0)
    assert status == 0, error
    assert answer.strip()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_readmes_curl_gets_a_reply(server):
    line = shlex.join(next(words for words in commands(README.read_text()) if words[0] == "curl"))
    assert "localhost:8000" in line
    words = shlex.split(line.replace("localhost:8000", f"127.0.0.1:{server.port}"))
    reply = subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout
    assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"


@each_page(PAGES)
def test_links_paths_and_json_are_sound(page):
    text = page.read_text()
    assert list(broken_links(text, page)) == []
    assert list(missing_paths(text)) == []
    for code in blocks(text, "json"):
        json.loads(code)
    # A block under another label, or none, would go unchecked.
    labels = {language for language, _ in FENCE.findall(text)}
    assert labels <= {*SHELL, "python", "json", "mermaid", "text"}
    assert page == README or f"](docs/{page.name})" in README.read_text()


@pytest.mark.parametrize(
    ("title", "settings"), [("Ignored", peer_flags.NO_JOB), ("Refused", peer_flags.MISSING)]
)
def test_the_peers_flags_are_listed_as_the_server_treats_them(title, settings):
    section = (ROOT / "docs/migrating.md").read_text().split(f"### {title}\n")[1].split("\n#")[0]
    first_cells = "".join(re.findall(r"^\|[^|]*", section, re.MULTILINE))
    listed = {flag.replace("-", "_") for flag in re.findall(r"`--([\w-]+)`", first_cells)}
    assert listed == set(settings)


@pytest.mark.parametrize(
    "command",
    [
        "pip install . && fastdeploy chat --modle M",
        "fastdeploy chat --model M --block-size 0",
        "fastdeploy serve M \\\n    --enable-eplb",
        "fastdeploy serve --config configs/none.yaml --dry-run",
        f"python -m {SERVER_MODULE} --model M --port 65536",
        "fastdeploy bench serve --num-prompts 0",
        "fastdeploy eplb simulate trace.npz --ep-size 0",
    ],
)
def test_a_wrong_command_is_noticed(command, refusals):
    assert len(refusals(f"```sh\n{command}\n```")) == 1


def test_wrong_links_paths_and_flags_are_noticed():
    text = "[a](docs/none.md) [b](docs/server.md#none) [c](#none) `engine/none.py` scripts/none.py"
    assert list(broken_links(text, README)) == ["docs/none.md", "docs/server.md#none", "#none"]
    assert list(missing_paths(text)) == ["engine/none.py", "scripts/none.py"]
    assert list(unknown_script_flags("```sh\npython scripts/check_rocm.py --none\n```"))
