"""The chat page in headless Chromium. Replies that no small model would write are played to it."""

import base64
import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

KEY = "test-key"
CHAT = "**/v1/chat/completions"
PIXEL = "R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs="

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def url(serve):
    with serve("--context", "2048", "--cache-tokens", "4096", "--api-key", KEY) as (url, _):
        yield url


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def locked(browser, url):
    """No test may meet an exception, a breach of the policy, or a request for anything else."""
    page, faults = browser.new_page(), []
    own = re.compile(rf"{re.escape(url)}/($|page/|v1/(models|chat/completions)$)")
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "status of 4" in line.text or faults.append(line.text))
    page.on("request", lambda request: own.match(request.url) or faults.append(request.url))
    page.set_default_timeout(120_000)
    page.goto(url)
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(locked):
    unlock(locked, KEY)
    expect(locked.locator("#status")).to_contain_text("Ready, with a context of 2,048 tokens")
    return locked


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def configure(page, **settings):
    page.get_by_role("button", name="Settings").click()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.keyboard.press("Escape")


def send(page, text):
    """Returns the body of the request."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT) as request:
        page.keyboard.press("Enter")
    return request.value.post_data_json


def finished(page):
    expect(page.locator("#stop")).to_be_hidden()
    return page.locator(".assistant").last


def play(page, text, reasoning="", last="[DONE]"):
    """Makes this every reply, a character at a time."""
    deltas = [{"reasoning_content": c} for c in reasoning] + [{"content": c} for c in text]
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 0}}
    events = [
        json.dumps({"choices": [{"delta": delta}], "usage": usage | {"completion_tokens": count}})
        for count, delta in enumerate(deltas, 1)
    ]
    body = ": keep-alive\n\n" + "".join(f"data: {event}\n\n" for event in [*events, last])
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"))


def rendered(page, text):
    """The HTML of Markdown that has grown a character at a time."""
    return page.evaluate(
        """async (text) => {
            const view = new (await import("./page/markdown.js")).Markdown();
            for (let end = 1; end <= text.length; end++) view.show(text.slice(0, end));
            return view.node.innerHTML;
        }""",
        text,
    )


def test_a_key_is_asked_for_once(locked):
    unlock(locked, "wrong é€")
    expect(locked.get_by_role("alert")).to_have_text("That is not this server's API key.")
    unlock(locked, KEY)
    expect(locked.locator("#model")).to_contain_text("SmolLM2")
    locked.reload()
    expect(locked.locator("#status")).to_contain_text("Ready")


def test_a_conversation_has_its_settings_and_its_cache_hits(page):
    instructions = "Answer briefly. " * 20
    configure(page, system=instructions, temperature=0, max_tokens=12)
    page.reload()
    expect(page.locator("#status")).to_contain_text("Ready")
    body = send(page, "What is the capital of France?")
    assert (body["temperature"], body["max_tokens"], "top_p" in body) == (0, 12, False)
    expect(finished(page)).to_contain_text(re.compile(r"Paris.*, 0 from the cache"))
    messages = send(page, "And of Italy?")["messages"]
    assert messages[0]["content"] == instructions and "Paris" in messages[2]["content"]
    expect(finished(page)).to_contain_text(re.compile(r"Rome.*, [1-9]\d+ from the cache"))
    page.get_by_role("button", name="New chat").click()
    assert len(send(page, "Hello")["messages"]) == 2


def test_a_reply_shows_with_its_rate_and_stop_ends_its_work(page, url):
    endless = {"ignore_eos": True}
    page.route(CHAT, lambda r: r.continue_(post_data=r.request.post_data_json | endless))
    send(page, "Tell me a long story.")
    expect(page.locator("[aria-busy=true] .figures")).to_contain_text(
        re.compile(r"tok/s\d\d+ written")
    )
    page.get_by_role("button", name="Stop").click()
    expect(finished(page)).to_contain_text(re.compile(r"\w+ \w+.*stopped", re.DOTALL))
    metrics = ""
    while not re.search(r"num_requests_running\S* 0", metrics):
        metrics = page.request.get(f"{url}/metrics", headers={"x-api-key": KEY}).text()
    assert int(re.search(r"generation_tokens_total\S* (\d+)", metrics)[1]) < 1500


def test_a_refused_question_goes_back_to_be_edited(page):
    send(page, "word " * 3000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 2048")
    expect(page.get_by_label("Message")).to_have_value("word " * 3000)
    expect(page.locator("article")).to_have_count(0)


def test_a_reply_that_fails_keeps_its_text(page):
    play(page, "Half", last=json.dumps({"error": {"message": "the device <b>failed</b>"}}))
    send(page, "Hello")
    expect(finished(page)).to_contain_text(re.compile("Half.*failed"))
    expect(page.get_by_role("alert")).to_have_text("The device <b>failed</b>.")


def test_reasoning_is_folded_and_sent_back(page):
    play(page, "So.", reasoning="Let me think.")
    send(page, "Hello")
    thought = finished(page).get_by_text("Let me think.")
    expect(thought).to_be_hidden()
    page.locator("summary").click()
    expect(thought).to_be_visible()
    assert send(page, "Why?")["messages"][1]["reasoning_content"] == "Let me think."


def test_images_are_attached_removed_and_sent(page):
    image = {"name": "red.gif", "mimeType": "image/gif", "buffer": base64.b64decode(PIXEL)}
    notes = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"text"}
    page.locator("#files").set_input_files([image, image, notes])
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not a PNG")
    expect(page.get_by_label("Remove this image")).to_have_count(2)
    page.get_by_label("Remove this image").first.click()
    play(page, "Red.")
    assert send(page, "Which colour?")["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{PIXEL}"}},
        {"type": "text", "text": "Which colour?"},
    ]
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 1)


def test_markdown(page):
    link = 'href="https://a.example/b_(c)" title="https://a.example/b_(c)" target="_blank"'
    for text, html in [
        ("# A\nb\n\n---", "<h2>A</h2><p>b</p><hr>"),
        ("*a **b** c* ~~d~~", "<p><em>a <strong>b</strong> c</em> <del>d</del></p>"),
        ("**a *b***", "<p><strong>a <em>b</em></strong></p>"),
        ("2 * 3 * 4, snake_case_name, \\*a\\*", "<p>2 * 3 * 4, snake_case_name, *a*</p>"),
        ("`*a*` ``b`c``", "<p><code>*a*</code> <code>b`c</code></p>"),
        ("> a\n> > b", "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"),
        (
            "3. a\n   - b\n\n4. c\nd",
            '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>',
        ),
        ("[a](https://a.example/b_(c))", f'<p><a {link} rel="noopener noreferrer">a</a></p>'),
    ]:
        assert rendered(page, text) == html
    for text, part in [
        ("````md\n```\n  *a*\n```\n````\nb", "<code>```\n  *a*\n```</code></pre></div><p>b</p>"),
        ("- a\n  ```\n  open", "<code>open</code></pre></div></li>"),
        ("a|b\n-|-:\n1|2\\|3", '<tr><td class="">1</td><td class="right">2|3</td></tr>'),
        (">" * 300, "&gt;" * 288),
    ]:
        assert part in rendered(page, text)


def test_no_reply_becomes_markup_or_script_or_a_request(page, url):
    tricks = [
        "<script>window.broken = true</script>",
        f'<img src="{url}/lure" onerror="window.broken = true">',
        "[a](javascript:window.broken=true) [b](JaVaScRiPt:1) [c](data:text/html,x) [d](/lure)",
        "**<iframe srcdoc=x>** `</code><b>` &lt;i&gt;",
    ]
    blocks = [f"![lure]({url}/lure)", f'[e]({url}/"onclick="x)', "```<i>\n</pre><u>\n```"]
    text = "\n\n".join([*tricks, *blocks, "# <b>", "<b>|<i>\n-|-\n<u>|<s>"])
    play(page, text, reasoning=text)
    send(page, text)
    answer = finished(page)
    for trick in [*tricks[:3], "<iframe srcdoc=x> </code><b> &lt;i&gt;", "</pre><u>"]:
        expect(answer).to_contain_text(trick)
    expect(page.locator("#turns").locator("script, img, iframe, b, i, u, s")).to_have_count(0)
    expect(page.locator("#turns").locator("[onclick], [onerror], [style]")).to_have_count(0)
    targets = answer.locator("a").evaluate_all("links => links.map((link) => link.href)")
    assert targets and all(target.startswith(url) for target in targets)
    assert page.evaluate("() => window.broken") is None


def test_the_policy_would_stop_markup_even_if_the_page_slipped(browser, url):
    page = browser.new_page()
    page.goto(url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("() => { document.body.innerHTML = '<b></b>' }")
    page.close()


def test_nothing_is_wider_than_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 600})
    play(page, "\n\n".join(["a" * 200, f"```\n{'b' * 200}\n```", f"{'cell|' * 30}\n{'-|' * 30}"]))
    send(page, "c" * 200)
    finished(page)
    for part in ["html", "main"]:
        assert page.locator(part).evaluate("(node) => node.scrollWidth") <= 320
