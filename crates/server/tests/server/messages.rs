//! Messages, as Claude Code uses it.

use serde_json::{Value, json};

use crate::client::{BUSY_REPLY, MESSAGES, Running, asking, joined, path_schema, types, with};

fn ask(more: Value) -> Value {
    let tools = json!([
        {"name": "read", "input_schema": path_schema(), "defer_loading": true},
        {"type": "web_search_20250305", "name": "web_search"},
    ]);
    let usual = json!({
        "model": "claude-any", "max_tokens": 32_000, "tools": tools,
        "thinking": {"type": "adaptive"}, "context_management": {"edits": []},
    });
    asking(MESSAGES, "Hello", with(usual, more))
}

#[test]
fn blocks_open_grow_and_close_in_order() {
    let server = Running::saying(BUSY_REPLY);
    let events = server.stream("/v1/messages?beta=true", &ask(json!({}))).events();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    let expected = [&["message_start"][..], &block.repeat(4), &["message_delta", "message_stop"]];
    assert_eq!(types(&events), expected.concat());
    assert_eq!(events[0]["message"]["content"], json!([]));
    assert_eq!(events[events.len() - 2]["delta"]["stop_reason"], "tool_use");

    let whole = server.whole(MESSAGES, &ask(json!({})));
    assert_eq!((&whole["stop_reason"], &whole["model"]), (&json!("tool_use"), &json!("scripted")));
    let of = |index: usize| Vec::from_iter(events.iter().filter(|e| e["index"] == index).cloned());
    for (index, key) in [(0, "thinking"), (0, "signature"), (1, "text")] {
        assert_eq!(whole["content"][index][key], joined(&of(index), &format!("/delta/{key}")));
    }
    assert_eq!(of(2)[0]["content_block"]["input"], json!({}));
    let input: Value = serde_json::from_str(&joined(&of(2), "/delta/partial_json")).unwrap();
    assert_eq!((&input, &whole["content"][2]["input"]), (&json!({"path": "a é"}), &input));
}

#[test]
fn each_reason_to_stop_has_its_name() {
    let server = Running::saying("one two");
    for (more, reason, sequence) in [
        (json!({}), "end_turn", None),
        (json!({"max_tokens": 2}), "max_tokens", None),
        (json!({"stop_sequences": ["two"]}), "stop_sequence", Some("two")),
    ] {
        let reply = server.whole(MESSAGES, &ask(more));
        assert_eq!(
            json!([reply["stop_reason"], reply["stop_sequence"]]),
            json!([reason, sequence])
        );
    }
}

#[test]
fn there_is_no_reasoning_unless_it_is_asked_for() {
    let server = Running::saying("Hi");
    for (thinking, closed) in [(json!(null), true), (json!({"type": "enabled"}), false)] {
        server.whole(MESSAGES, &ask(json!({"thinking": thinking})));
        assert_eq!(server.heard().ends_with("</think>\n\n"), closed);
    }
}

#[test]
fn an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes() {
    let server = Running::saying("Hi");
    for (asked, taken) in [("low", "low"), ("medium", "low"), ("high", "xhigh"), ("max", "xhigh")] {
        server.whole(MESSAGES, &ask(json!({"output_config": {"effort": asked}})));
        assert!(server.heard().starts_with(&format!("<s>Effort: {taken}\n")), "{asked}");
    }
}

#[test]
fn an_agent_s_turns_extend_a_cached_prompt() {
    let server = Running::saying(BUSY_REPLY);
    let mut messages = vec![json!({"role": "user", "content": "Go"})];
    let mut earlier = String::new();
    for turn in 0..3 {
        let attribution = format!("x-anthropic-billing-header: cc_version=2; cch={turn};");
        let system =
            json!([{"type": "text", "text": attribution}, {"type": "text", "text": "Be brief."}]);
        let body = ask(json!({"system": system, "messages": messages}));
        let work = server.model.script().work;
        let cached_before = server.model.script().heard.len();
        let reply = server.whole(MESSAGES, &body);
        let (heard, count) =
            (server.heard(), |key: &str| reply["usage"][key].as_u64().unwrap() as usize);
        assert!(heard.starts_with(&earlier) && heard.contains("system\nBe brief."), "{heard}");
        assert_eq!(heard.matches("Mind the time.").count(), turn);
        assert_eq!(heard.matches("Error: no such file").count(), turn);

        let total = count("input_tokens") + count("cache_read_input_tokens");
        assert_eq!(
            server.whole("/v1/messages/count_tokens", &body),
            json!({"input_tokens": total})
        );
        assert!(count("cache_read_input_tokens") + 64 > cached_before, "{reply}");
        let done = server.model.script().work - work;
        assert_eq!(done, count("input_tokens") + count("output_tokens") - 1);

        let result = |index: usize, content: Value| {
            let id = &reply["content"][index]["id"];
            json!({"type": "tool_result", "tool_use_id": id, "content": content, "is_error": index == 3})
        };
        let results =
            [result(2, json!([{"type": "text", "text": "A"}])), result(3, json!("no such file"))];
        messages.extend([
            json!({"role": "assistant", "content": reply["content"]}),
            json!({"role": "user", "content": results}),
            json!({"role": "system", "content": "Mind the time."}),
        ]);
        earlier = heard;
    }
}

#[test]
fn errors_have_anthropic_s_shape_and_words() {
    let server = Running::saying("Hi");
    let error =
        server.stream(MESSAGES, &asking(MESSAGES, &"x".repeat(5000), json!({}))).expect(400);
    let message = "prompt is too long: 5026 tokens > 4096 maximum";
    let expected = json!({"type": "invalid_request_error", "message": message});
    assert_eq!(error, json!({"type": "error", "error": expected}));

    let image = json!({"type": "image", "source": {"type": "base64", "data": "AA=="}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [image]});
    let body = json!({"messages": [{"role": "user", "content": [result]}]});
    let error = server.post(MESSAGES, &body).expect(400);
    let message = "`messages[0].content[0].content[0]` is an image, but this model reads only text";
    assert_eq!(error["error"]["message"], message);
}

#[test]
fn the_assistant_s_last_message_is_continued() {
    let server = Running::saying(" Paris.");
    let after = |content: Value, more| {
        let last = json!({"role": "assistant", "content": content});
        with(json!({"messages": [{"role": "user", "content": "Where?"}, last]}), more)
    };
    let reply = server.whole(MESSAGES, &after(json!("It is in"), json!({})));
    assert_eq!(reply["content"], json!([{"type": "text", "text": " Paris."}]));
    assert!(server.heard().ends_with("<|im_start|>assistant\nIt is in"), "{}", server.heard());

    server.whole(MESSAGES, &after(json!(""), json!({})));
    assert!(
        server
            .heard()
            .ends_with("Where?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    );

    let call = json!([{"type": "tool_use", "id": "a", "name": "read", "input": {}}]);
    server.whole("/v1/messages/count_tokens", &after(call, json!({})));
    server.post(MESSAGES, &after(json!("{"), json!({"guided_json_object": true}))).expect(400);
}

#[test]
fn a_refused_image_does_not_spoil_later_turns() {
    let server = Running::saying("Hi");
    let image = json!({"type": "image", "source": {"type": "base64", "data": "AA=="}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [image]});
    let user = |content: Value| json!({"role": "user", "content": content});
    for messages in [
        json!([user(json!([image])), user(json!("Never mind."))]),
        json!([user(json!([result, {"type": "text", "text": "Never mind."}]))]),
    ] {
        server.whole(MESSAGES, &json!({"messages": messages}));
        assert!(server.heard().contains("[Here was an image, which this model cannot read.]"));
    }
}

#[test]
fn arguments_that_are_not_json_reach_the_client() {
    let server = Running::saying(
        "<tool_call>\n{\"name\": \"read\", \"arguments\": {path: 1}}\n</tool_call>",
    );
    let reply = server.whole(MESSAGES, &ask(json!({})));
    assert_eq!(reply["content"][0]["input"], json!({"malformed_arguments": "{path: 1}"}));
}

#[test]
fn reasoning_keeps_to_its_budget() {
    let server = Running::saying("<think>abcdef</think>So.");
    let thinking = json!({"type": "enabled", "budget_tokens": 3});
    let reply = server.whole(MESSAGES, &ask(json!({"thinking": thinking, "max_tokens": 20})));
    assert_eq!(reply["content"][0]["thinking"], "abc");
}
