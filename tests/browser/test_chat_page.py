"""A bundled LLM answers in its page as it does natively."""

import json
import shutil
from pathlib import Path

import pytest

import rushlight
from rushlight.llm import bundle, decoder, npm
from tests.support.browser import assert_tint_compiles
from tests.support.checkpoints import CONFIG, random_tensors, write_checkpoint
from tests.support.cli import cli
from tests.support.scripted import scripted_llm

AWKWARD = ["  I'M 12345\n\n你好 🦙", "<b>bold</b> & <img src=x onerror=alert(1)>", "it 's , fine ."]
CONTEXT = 160
REPLIES = """async ([folder, profile, conversations, sampling, settings]) => {
  const { Assistant } = await import(`${folder}/assistant.js`);
  const { load } = await import(`${folder}/rushlight.js`);
  globalThis.assistant ??= await Assistant.load(load(folder, { profile }));
  Object.assign(assistant.settings.sampling, sampling);
  Object.assign(assistant.settings, settings);
  const replies = [];
  for (const messages of conversations) {
    let last;
    for await (last of assistant.reply(messages));
    replies.push({ ...last, prompt: assistant.encode(messages) });
  }
  return replies;
}"""


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def llm(site, device, tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("models") / "tiny-llama", random_tensors()
    tensors["lm_head.weight"][CONFIG["eos_token_id"]] = 0  # So that no reply is empty.
    # Replies must be free of Markdown and white space to be shown as they are.
    not_letters = [token for token in range(CONFIG["vocab_size"]) if token not in (2, *range(36, 62))]
    generation = {"max_new_tokens": 12, "suppress_tokens": not_letters}
    write_checkpoint(folder, tensors=tensors, generation=generation)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "_SOFTWARE_CHUNK", 24)  # So that prompts take several chunks.
        patch.setattr(decoder, "_GPU_CHUNK", 24)
        with rushlight.LLM(folder, context=CONTEXT, device=device) as loaded:
            loaded.bundle(site.root / "chat")
            yield loaded


def assert_replies_match(page, folder, profile, llm, conversations, count, **sampling):
    replies = page.evaluate(REPLIES, [folder, profile, conversations, sampling, {"max_tokens": count}])
    for messages, reply in zip(conversations, replies, strict=True):
        native = llm.chat(messages, max_tokens=count, temperature=0, **sampling)
        assert reply["prompt"] == llm._source.tokenizer.encode_chat(messages)
        assert (reply["tokens"], reply["text"]) == (native.tokens, native.text)
        assert reply["finishReason"] == native.finish_reason


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["software", "baseline"])
def test_prompt_ids_and_greedy_tokens_are_the_native_ones(page, llm, profile):
    """`baseline` also submits steps ahead, as on a GPU."""
    longer = [user(AWKWARD[0]), {"role": "assistant", "content": "Yes"}, user("Go on")]
    conversations = [*([user(text)] for text in AWKWARD), longer, longer, [user("x" * (CONTEXT - 22))]]
    assert_replies_match(page, "/chat", profile, llm, conversations, 8)
    assert_replies_match(page, "/chat", profile, llm, [longer], 12, repetition_penalty=3)

    def twice(sampling, **settings):
        return page.evaluate(REPLIES, ["/chat", profile, [longer] * 2, sampling, settings])

    greedy = llm.chat(longer)
    first, second = twice({"noise": 1, "temperature": 5, "repetition_penalty": 1})
    assert first["tokens"] != second["tokens"]
    assert [reply["tokens"] for reply in twice({"top_k": 1})] == [greedy.tokens] * 2

    stop = greedy.tokens[3]
    for reply in twice({}, stop_ids=[stop]):
        assert (reply["tokens"], reply["finishReason"]) == (
            greedy.tokens[: greedy.tokens.index(stop)],
            "stop",
        )
    letter = next(letter for letter in greedy.text if letter.isascii())
    for reply in twice({}, stop_ids=[], stop_strings=[letter]):
        assert (reply["text"], reply["finishReason"]) == (llm.chat(longer, stop=letter).text, "stop")


def test_a_character_that_spans_tokens_appears_whole(page, llm):
    script = """async (tokens) => {
      const { Assistant } = await import("/chat/assistant.js");
      const execute = async () => [null, { data: [tokens.shift() ?? 0] }];
      const method = { inputs: Array(16).fill({ largest: [99, 99] }), execute };
      const assistant = await Assistant.load({ loadMethod: () => method });
      const texts = [];
      for await (const { text } of assistant.reply([{ role: "user", content: "Hi" }])) texts.push(text);
      return texts;
    }"""
    llama = llm._source.tokenizer.encode("🦙", add_special_tokens=False)
    assert page.evaluate(script, [*llama, CONFIG["eos_token_id"], *llama]) == ["", "", "", "🦙", "🦙"]


def say(page, text):
    page.wait_for_selector("#send:enabled")
    page.fill("#message", text)
    page.press("#message", "Enter")


def reply(page):
    page.wait_for_selector("#send:visible")
    return page.locator(".assistant .text").last.text_content()


def test_a_conversation_in_the_page(page, site, llm):
    page.goto(f"{site.url}/chat/")
    say(page, AWKWARD[1])
    first = llm.chat([user(AWKWARD[1])]).text
    assert (page.title(), reply(page)) == ("tiny-llama", first)
    assert (
        page.text_content(".user .text") == AWKWARD[1] and not page.locator("#messages :is(b, img)").count()
    )
    assert "tokens/s" in page.inner_text(".assistant .quiet")

    say(page, "x" * CONTEXT)
    assert f"the model holds {CONTEXT}" in page.inner_text("#error:visible")
    assert page.input_value("#message") == "x" * CONTEXT

    say(page, "More")
    assert (
        reply(page)
        == llm.chat([user(AWKWARD[1]), {"role": "assistant", "content": first}, user("More")]).text
    )
    assert page.locator("article").count() == 4 and not page.is_visible("#error")

    page.click("#restart")
    page.evaluate("""() => {
      const stopAtText = new MutationObserver(() => {
        if (!document.querySelector(".assistant .quiet")?.textContent) return;
        stopAtText.disconnect();
        document.querySelector("#stop").click();
      });
      stopAtText.observe(document.body, { subtree: true, childList: true });
    }""")
    say(page, "Stop me")
    reply(page)
    assert page.inner_text(".assistant .quiet") == "1 token · stopped"

    page.click("#restart")
    say(page, AWKWARD[1])
    assert reply(page) == first
    page.set_viewport_size({"width": 320, "height": 568})
    assert page.evaluate("[...document.querySelectorAll('html, main')].every((x) => x.scrollWidth <= 320)")


def test_a_page_of_ones_own_streams_a_chat(page, llm):
    script = """async (messages) => {
      const { loadChat } = await import("/chat/assistant.js");
      const chat = await loadChat();
      for await (const _ of chat(messages, { temperature: 9 })) break;
      const contents = [];
      let refusal;
      for await (const { content } of chat(messages, { maxTokens: 5, temperature: 0 })) {
        contents.push(content);
        refusal = await chat(messages).next().catch((error) => error.message);
      }
      return [contents, refusal];
    }"""
    contents, refusal = page.evaluate(script, [user("Hi")])
    assert (len(contents), contents[-1]) == (5, llm.chat([user("Hi")], max_tokens=5).content)
    assert "another reply" in refusal


MARKDOWN = """<think>
They want **a plan**, <b>with code</b>.
</think>

# A plan

Some **bold**, *slanted* and `x < y`, with [a link](https://example.com/a).
<img src=x onerror=alert(1)> [bad](javascript:alert(1)) ![picture](https://example.com/a.png)

<script>alert(1)</script>

3. Three
4. Four
   - Within

```html
<b>a line of code that is far too long for a phone, and so must scroll by itself</b>
```

> Quoted

| Name | Size |
|---|---|
| One | 1 |"""
# The page, with a script in place of the GPU's tokens.
SCRIPTED = """async (tokens) => {
  const { Decoder } = await import("/chat/decoder.js");
  Decoder.prototype.generate = async function* () { yield* tokens; };
  const { Assistant } = await import("/chat/assistant.js");
  const { reply } = Assistant.prototype;
  Assistant.prototype.reply = function (messages) {
    Object.assign(this.settings, { context: 999, max_tokens: null });
    return reply.call(this, messages);
  };
}"""


def say_markdown(page, site, llm):
    page.goto(f"{site.url}/chat/")
    tokens = llm._source.tokenizer.encode(MARKDOWN, add_special_tokens=False)
    page.evaluate(SCRIPTED, [*tokens, CONFIG["eos_token_id"]])
    say(page, "Make me a plan")
    return reply(page)


def test_markdown_is_rendered_thinking_is_folded_and_nothing_becomes_markup(page, site, llm):
    text = say_markdown(page, site, llm)
    for literal in ("<img src=x onerror=alert(1)>", "[bad](javascript:alert(1))", "<script>", "<b>a line"):
        assert literal in text
    tags = page.evaluate("[...document.querySelectorAll('.assistant .text *')].map((x) => x.localName)")
    blocks = {"h3", "p", "ol", "ul", "li", "pre", "blockquote", "table", "tr", "th", "td"}
    assert set(tags) == blocks | {"strong", "em", "code", "a", "br", "span"}
    links = page.evaluate("[...document.querySelectorAll('.assistant a')].map((x) => x.href)")
    assert links == ["https://example.com/a", "https://example.com/a.png"]
    assert page.get_attribute(".assistant ol", "start") == "3"
    assert not page.is_visible("details p")
    page.click("summary")
    assert page.inner_text("details p") == "They want **a plan**, <b>with code</b>."
    page.set_viewport_size({"width": 320, "height": 568})
    assert page.evaluate("[...document.querySelectorAll('html, main')].every((x) => x.scrollWidth <= 320)")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3", "\n<think>\nHm <\n</think>\n\nYes <think>"),
        ("qwen3", " <thin ice"),
        ("gemma4", "<|channel>thought\nHm<channel|>Yes"),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        ),
    ],
)
def test_the_page_finds_the_thinking_where_python_does(page, llm, family, text):
    script = """async ([text, thinking]) => {
      const { splitThinking } = await import("/chat/thinking.js");
      return [...text].map((_, at) => splitThinking(text.slice(0, at + 1), thinking, at + 1 === text.length));
    }"""
    native = scripted_llm([text], family)
    whole, parts = native.chat([user("Hi")]), page.evaluate(script, [text, bundle._thinking(native._chat)])
    assert parts[-1] == {"reasoning": whole.reasoning, "content": whole.content}
    assert all(getattr(whole, name).startswith(part[name]) for part in parts for name in part)


def test_the_page_names_a_missing_file(page, site, llm):
    shutil.copytree(
        site.root / "chat", site.root / "partial", ignore=shutil.ignore_patterns("tokenizer.json")
    )
    page.goto(f"{site.url}/partial/")
    assert "Cannot read tokenizer.json" in page.inner_text("#error:visible")


def test_tint_compiles_the_shaders_of_every_plan(page, site, llm):
    assert_tint_compiles(page, site.root / "chat")


def test_the_libraries_come_with_their_licences_and_are_those_that_are_type_checked(site, llm):
    locked = json.loads((Path(__file__).parents[2] / "package-lock.json").read_text())["packages"]
    for package in npm.PACKAGES:
        assert "License" in (site.root / "chat" / f"{package.path}.LICENSE.txt").read_text()
        if package.name != "marked":  # Its types are declared by hand.
            assert locked[f"node_modules/{package.name}"]["integrity"] == package.integrity


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "there is no npm"),
        ("echo offline >&2; exit 1", "npm could not fetch .*: offline"),
        ("echo other > other.tgz", "npm gave other bytes"),
    ],
)
def test_trouble_with_npm_is_named(llm, tmp_path, empty_cache, monkeypatch, script, reason):
    (tmp_path / "npm").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "npm").chmod(0o755)
    monkeypatch.setattr(npm.shutil, "which", lambda *_, **__: script and str(tmp_path / "npm"))
    with pytest.raises(rushlight.Error, match=reason):
        llm.bundle(tmp_path / "site")
    assert not (tmp_path / "site").exists()


@pytest.mark.heavy
def test_smollm2_answers_as_it_does_natively(page, site, device):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "In one sentence, what is the capital of France?"
    assert cli("bundle", name, "-o", site.root / "smol", "--context", 512).code == 0
    assert max(path.stat().st_size for path in (site.root / "smol").rglob("*")) < 25_000_000
    with rushlight.LLM(name, context=512, device=device) as llm:
        page.goto(f"{site.url}/smol/")
        say(page, question)
        assert reply(page) == llm.chat([user(question)]).text and "Paris" in reply(page)
        site.requests.clear()
        page.goto(f"{site.url}/blank.html")
        assert_replies_match(page, "/smol", None, llm, [[user(question)], [user(AWKWARD[0])]], 16)
        assert not [path for path in site.requests if "/weights/" in path]
