import pytest

from fastdeploy_rocm.engine.chat_template import plain_messages, render_chat, template_source

HELLO = [{"role": "user", "content": "Hello"}]
ECHO = "{{ messages[0].content }}"


def test_the_helpers_that_templates_expect():
    source = (
        "{% for m in messages %}\n  {% generation %}{{ tools | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%Y') | length }}"
    )
    assert (
        render_chat(source, HELLO * 2, {"tools": {"b": "<é>", "a": 1}}) == '{"b": "<é>", "a": 1}4'
    )


def test_a_message_is_never_run_as_a_template():
    assert render_chat(ECHO, [{"role": "user", "content": "{{ 1 + 1 }}"}], {}) == "{{ 1 + 1 }}"


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert render_chat(ECHO, plain_messages([{"role": "user", "content": parts}]), {}) == "a\nb"


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        ("{{ raise_exception('no system role') }}", HELLO, "no system role"),
        ("{{ ''.__class__.__mro__ }}", HELLO, "unsafe"),
        ("{% if %}", HELLO, "invalid at line 1"),
        (ECHO, [], "messages"),
        (ECHO, "Hello", "messages"),
        (ECHO, [{"content": "a"}], "messages.0.role"),
        (ECHO, [{"role": "user", "text": "a"}], "needs content"),
        (ECHO, [{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
    ],
)
def test_faults_are_named(source, messages, message):
    with pytest.raises(ValueError, match=message):
        render_chat(source, plain_messages(messages), {})


def test_a_template_file_saved_on_windows(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes(b"\xef\xbb\xbf{% if true %}\r\na\r\nb{% endif %}\r\n")
    assert render_chat(template_source(str(path)), HELLO, {}) == "a\nb"
    with pytest.raises(ValueError, match="neither a file nor a template"):
        template_source(str(tmp_path / "missing.jinja"))
