"""A tiny ERNIE with a SentencePiece model that is trained here, and spare ids beyond it."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tiny import DATA, edit_json, edit_tensors

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.engine.grammar import GuidedDecodingParams
from fastdeploy_rocm.engine.rules import Rules, RuleSpec, Thinking
from fastdeploy_rocm.engine.text_stream import Detokenizer
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.entrypoints.bench.workloads import sample_text

PIECES, VOCAB = 480, 522
CLS, THINK, SEP = 3, PIECES, PIECES + 1
TEMPLATE = "{{ cls_token }}{% for m in messages %}{{ m.content }}<|sep|>{% endfor %}"


@pytest.fixture(scope="module", params=[False, True], ids=["as ERNIE", "with a leading space"])
def folder(request, tmp_path_factory):
    folder = shutil.copytree(DATA / "tiny_ernie", tmp_path_factory.mktemp("pieces") / "ernie")
    name = "model.embed_tokens.weight"
    edit_tensors(folder, lambda t: t.update({name: np.concatenate([t[name], -t[name]])}))
    edit_json(folder / "config.json", vocab_size=VOCAB)
    edit_json(folder / "generation_config.json", eos_token_id=2)
    with (folder / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(sample_text().splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=PIECES,
            byte_fallback=True,
            control_symbols=["<|cls|>"],
            normalization_rule_name="identity",
            add_dummy_prefix=request.param,
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    (folder / "added_tokens.json").write_text(json.dumps({"<think>": THINK, "<|sep|>": SEP}))
    config = {"cls_token": "<|cls|>", "additional_special_tokens": ["<|sep|>"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder)


@pytest.fixture(scope="module")
def library(folder):
    return SentencePieceProcessor(str(folder / "tokenizer.model"))


@given(text=st.lists(st.sampled_from(["the", " ", "ing", "\n", "é", "中", "😀"])).map("".join))
def test_text_is_encoded_as_by_the_library_and_streams_back(llm, library, text):
    ids = llm.tokenizer.encode(text)
    assert ids == library.encode(text)
    assert llm.tokenizer.decode(ids) == text
    assert "".join(map(Detokenizer(llm.tokenizer, CLS).add, ids)) == text


def test_chat_with_special_and_added_tokens(llm, library):
    messages = [{"role": "user", "content": "the<think>"}]
    ids = llm.chat(messages, SamplingParams(max_tokens=1))[0].prompt_token_ids
    assert ids == [CLS, *library.encode("the"), THINK, SEP]
    assert llm.tokenizer.decode([*ids, VOCAB - 1]) == "the<think>"
    assert llm.tokenizer.decode([CLS, THINK, SEP], False) == "<|cls|><think><|sep|>"


def test_a_stop_string_ends_the_text(llm):
    options = {"max_tokens": 40, "seed": 1, "ignore_eos": True}
    text = llm.generate("the", SamplingParams(**options))[0].outputs.text
    stop = text[20:24]
    stopped = llm.generate("the", SamplingParams(stop=stop, **options))[0].outputs
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("choice", ["the  thing is 中é", "<|sep|> and \u2581"])
def test_a_grammar_is_followed(llm, choice):
    params = SamplingParams(max_tokens=60, guided_decoding=GuidedDecodingParams(choice=[choice]))
    output = llm.generate("the", params)[0].outputs
    assert (output.text, output.finish_reason) == (choice, "stop")
    assert "thing" not in choice or len(output.token_ids) < len(choice.encode())


def test_ids_beyond_the_tokenizer_have_no_probability(llm):
    params = SamplingParams(max_tokens=200, temperature=2, top_p=1, ignore_eos=True, seed=0)
    assert max(llm.generate("the", params)[0].outputs.token_ids) <= SEP
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    _, last, spare = llm.generate([CLS, SEP, SEP + 1], params)[0].prompt_logprobs
    assert last[SEP].logprob > spare[SEP + 1].logprob == -np.inf


def test_a_budget_holds_for_reasoning_that_opens_after_a_newline(llm, library):
    spec = RuleSpec(thinking=Thinking((THINK,), (SEP,), is_open=False, max_tokens=3))
    rules = Rules(spec, llm._admission.grammars, None)
    mask = rules.mask([library.piece_to_id("<0x0A>"), THINK, 300], 0)
    assert int.from_bytes(mask, "little") == 1 << SEP


def test_other_file_names_and_options(folder, library, tmp_path):
    shutil.copy(folder / "tokenizer.model", tmp_path / "spm.model")
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": False,
        "added_tokens_decoder": {str(SEP): {"content": "<|sep|>", "special": True}},
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(Checkpoint.open(str(tmp_path)))
    assert tokenizer.encode("the") == [1, *library.encode("the")]
    assert tokenizer.decode(tokenizer.encode("a<|sep|>b")) == "ab"
    for content in (b"", b"damaged"):
        (tmp_path / "spm.model").write_bytes(content)
        with pytest.raises(ValueError, match=r"spm\.model is not a usable"):
            Tokenizer(Checkpoint.open(str(tmp_path)))
