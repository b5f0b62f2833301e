"""Text output, through the whole API, from a worker that recites given tokens."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import EOS, write_bpe

from fastdeploy_rocm import SamplingParams
from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.engine.text_stream import Detokenizer, StopStrings
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.worker.step import ChunkResult


@pytest.fixture
def recite(llm, monkeypatch):
    def run(tokens, **options):
        def step(chunks):
            return [ChunkResult([], tokens[chunk.end - chunk.prompt_length]) for chunk in chunks]

        monkeypatch.setattr(llm.core.runner, "step", step)
        params = SamplingParams(**{"max_tokens": len(tokens)} | options)
        pieces = [output.outputs.text for output in llm.generate("a", params, stream=True)]
        whole = llm.generate("a", params)[0].outputs
        assert "".join(pieces) == whole.text
        return whole

    return run


@given(st.text("aé 中文😀\n", min_size=1, max_size=30), st.data())
def test_s1_characters_that_span_tokens(recite, text, data):
    tokens = text.encode()
    assert recite(tokens).text == text
    cut = data.draw(st.integers(1, len(tokens)))
    assert recite(tokens[:cut]).text == tokens[:cut].decode(errors="ignore")


@settings(max_examples=100)
@given(
    st.lists(st.sampled_from([b"a", b"\xff" * 9, b"\xe4\xb8", b"\x80", "😀".encode()]), max_size=25)
)
def test_invalid_bytes_lose_no_valid_text(recite, parts):
    tokens = b"".join(parts) + b"."
    assert recite(tokens).text == tokens.decode(errors="replace")


def test_s2_no_part_of_a_stop_string_is_sent():
    text, stop = "one <e<end> two", "<end>"
    for cuts in range(1 << (len(text) - 1)):
        bounds = [0, *(i + 1 for i in range(len(text) - 1) if cuts >> i & 1), len(text)]
        stops, sent = StopStrings(["> two", stop]), ""
        for start, end in pairwise(bounds):
            sent += "" if stops.matched else stops.add(text[start:end])
        assert (sent, stops.matched) == ("one <e", True)


def test_s2_through_the_api(recite):
    stopped = recite("ab停止cd".encode(), stop="停止")
    assert (stopped.text, stopped.finish_reason, len(stopped.token_ids)) == ("ab", "stop", 8)
    held = recite(b"ab<en", stop=["<end>"])
    assert (held.text, held.finish_reason) == ("ab<en", "length")
    assert recite([*b"ab<en", EOS], stop=["<end>"]).text == "ab<en"
    assert recite(b"a.b.c", stop=".", min_tokens=2).text == "a.b"


def test_end_tokens(recite):
    tokens = [*b"ab", EOS, *b"c;d"]
    ended = recite(tokens)
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("ab", tokens[:3], "stop")
    on = recite(tokens, ignore_eos=True)
    assert (on.text, on.token_ids, on.finish_reason) == ("abc;d", tokens, "length")
    own = recite(tokens, ignore_eos=True, stop_token_ids=[ord(";")])
    assert (own.text, own.token_ids, own.finish_reason) == ("abc", tokens[:5], "stop")


def test_sentencepiece_spaces_and_byte_fallback(tmp_path):
    pieces = ["▁Hello", "▁big", "▁", "<0xE4>", "<0xB8>", "<0xAD>", "!"]
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    pieces += sorted({f"<0x{byte:02X}>" for byte in range(256)} - set(pieces))
    vocab = {piece: i for i, piece in enumerate(pieces)}
    write_bpe(tmp_path, vocab, {"type": "Sequence", "decoders": steps}, byte_fallback=True)
    text = Detokenizer(Tokenizer(Checkpoint.open(str(tmp_path))), last_prompt_id=0)
    assert "".join(map(text.add, [1, 2, 2, 3, 4, 5, 3, 4, 5, 1, 6])) == " big  中中 big!"
