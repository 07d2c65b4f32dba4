//! Responses, as Codex uses it.

use serde_json::{Value, json};

use crate::client::{BUSY_REPLY, RESPONSES, Running, asking, joined, path_schema, types, with};

fn ask(more: Value) -> Value {
    let read = json!({"type": "function", "name": "read", "parameters": path_schema()});
    let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"});
    let tools = json!([
        read,
        {"type": "namespace", "name": "mcp__files__", "description": "", "tools": [read]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "web_search"},
    ]);
    let usual =
        json!({"instructions": "Be brief.", "tools": tools, "reasoning": null, "store": false});
    asking(RESPONSES, "Hello", with(usual, more))
}

fn done_items(events: &[Value]) -> Value {
    let done = events.iter().filter(|event| event["type"] == "response.output_item.done");
    done.map(|event| event["item"].clone()).collect()
}

#[test]
fn items_are_built_up_by_numbered_events() {
    let server = Running::saying(BUSY_REPLY);
    let events = server.stream(RESPONSES, &ask(json!({}))).events();
    let item = |inner: &str| format!("output_item.added {inner} output_item.done");
    let text =
        |kind| item(&format!("content_part.added {kind}.delta {kind}.done content_part.done"));
    let call = item("function_call_arguments.delta function_call_arguments.done");
    let (reasoning, message) = (text("reasoning_text"), text("output_text"));
    let expected = format!("created in_progress {reasoning} {message} {call} {call} completed");
    assert_eq!(types(&events).join(" ").replace("response.", ""), expected);
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number));

    let streamed = &events.last().unwrap()["response"];
    assert_eq!(streamed["output"], done_items(&events));
    let whole = server.whole(RESPONSES, &ask(json!({})));
    assert_eq!(whole["usage"]["total_tokens"], streamed["usage"]["total_tokens"]);
    for (index, key) in ["/content/0/text", "/content/0/text", "/arguments"].into_iter().enumerate()
    {
        let own = Vec::from_iter(events.iter().filter(|e| e["output_index"] == index).cloned());
        assert_eq!(whole["output"][index].pointer(key), Some(&json!(joined(&own, "/delta"))));
    }
}

#[test]
fn namespaces_and_custom_tools_go_there_and_back() {
    let calls = [
        r#"{"name": "mcp__files__read", "arguments": {"path": "a"}}"#,
        r#"{"name": "apply_patch", "arguments": {"input": "  +\"x\"\n"}}"#,
    ];
    let server =
        Running::saying(&calls.map(|c| format!("<tool_call>\n{c}\n</tool_call>")).join("\n"));
    let events = server.stream(RESPONSES, &ask(json!({}))).events();
    let heard = server.heard();
    assert!(heard.contains("start: /.+/s") && !heard.contains("web_search"), "{heard}");
    let items = done_items(&events);
    let (read, patch) = (&items[0], &items[1]);
    assert_eq!(json!([read["namespace"], read["name"]]), json!(["mcp__files__", "read"]));
    assert_eq!(json!([patch["type"], patch["input"]]), json!(["custom_tool_call", "  +\"x\"\n"]));
    assert!(types(&events).contains(&"response.custom_tool_call_input.done"));

    let parts = json!([{"type": "input_text", "text": "Patched"}]);
    let input = json!([
        {"role": "user", "content": "Hello"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        read,
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        patch,
        {"type": "web_search_call", "status": "completed"},
        {"type": "function_call_output", "call_id": read["call_id"], "output": "Read"},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": parts},
        {"type": "message", "role": "developer", "content": "Hurry."},
    ]);
    server.whole(RESPONSES, &ask(json!({"input": input})));
    let later = server.heard();
    let mut rest = later.strip_prefix(&heard).unwrap();
    for piece in ["Hm.", "Wait.", calls[0], calls[1], "tool\nRead", "tool\nPatched", "Hurry."] {
        rest = rest.split_once(piece).unwrap_or_else(|| panic!("no {piece} in {later}")).1;
    }
}

#[test]
fn the_input_can_declare_tools_and_change_settings() {
    let server = Running::saying("Hi");
    let tool =
        |name, description| json!({"type": "function", "name": name, "description": description});
    let space =
        json!({"type": "namespace", "name": "n", "description": "N", "tools": [tool("a", "A")]});
    let change = json!({"add": [tool("b", "new")], "remove": [{"type": "function", "name": "c"}]});
    let gone = with(space.clone(), json!({"name": "gone"}));
    let input = json!([
        {"type": "additional_tools", "tools": [tool("b", "old"), tool("c", "C"), space, gone]},
        {"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "gone"}]}},
        {"role": "user", "content": "Hello"},
        {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": change},
    ]);
    server.whole(RESPONSES, &json!({"input": input, "reasoning": {"effort": "xhigh"}}));
    let heard = server.heard();
    assert!(heard.starts_with("<s>Effort: low"), "{heard}");
    let tools = heard.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let shown =
        tools.map(|tool| json!([tool["function"]["name"], tool["function"]["description"]]));
    assert_eq!(shown.collect::<Value>(), json!([["b", "new"], ["n__a", "N\nA"]]));
}

#[test]
fn a_call_that_is_cut_short_is_never_done() {
    let server = Running::saying(BUSY_REPLY);
    let events = server.stream(RESPONSES, &ask(json!({"max_output_tokens": 70}))).events();
    assert_eq!(done_items(&events).as_array().unwrap().len(), 2);
    let last = events.last().unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["incomplete_details"]["reason"], "max_output_tokens");
    assert_eq!(last["response"]["output"][2]["status"], "incomplete");
}

#[test]
fn overflow_fails_a_stream_from_within() {
    let (server, body) = (Running::saying("Hi"), ask(json!({"input": "x".repeat(5000)})));
    let events = server.stream(RESPONSES, &body).events();
    assert_eq!(types(&events), ["response.created", "response.in_progress", "response.failed"]);
    assert_eq!(events[2]["response"]["error"]["code"], "context_length_exceeded");
    assert_eq!(
        server.post(RESPONSES, &body).expect(400)["error"]["code"],
        "context_length_exceeded"
    );
}

#[test]
fn stored_state_is_refused() {
    let server = Running::saying("Hi");
    for (more, path) in [
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"input": [{"type": "item_reference", "id": "msg_1"}]}), "input[0]"),
    ] {
        assert_eq!(server.post(RESPONSES, &ask(more)).expect(400)["error"]["param"], path);
    }
}

#[test]
fn allowed_tools_may_be_in_a_namespace() {
    let read = json!({"type": "function", "namespace": "mcp__files__", "name": "read"});
    let tools = json!([read, {"type": "web_search"}]);
    let choice = json!({"type": "allowed_tools", "mode": "required", "tools": tools});
    let server = Running::saying("No.");
    let more =
        json!({"tool_choice": choice, "reasoning": {"effort": "none"}, "max_output_tokens": 80});
    let reply = server.whole(RESPONSES, &ask(more));
    assert_eq!(reply["output"][0]["namespace"], "mcp__files__", "{reply}");
}

#[test]
fn a_custom_tool_is_held_to_its_grammar() {
    let server = Running::saying("");
    // Whether a model that wants to write `input` may.
    let allows = |syntax, definition, input: &str| {
        let call = json!({"input": input});
        server.say(&format!(
            "<tool_call>\n{{\"name\": \"edit\", \"arguments\": {call}}}\n</tool_call>"
        ));
        let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
        let tools = json!([{"type": "custom", "name": "edit", "format": format}]);
        let body = asking(RESPONSES, "Go", json!({"tools": tools, "max_output_tokens": 200}));
        server.whole(RESPONSES, &body)["output"][0]["input"] == input
    };
    let edits = r#"
        start: "<< a/b"i LF change+ [">>"]  // The end may be left out.
        ?change: ("+" | "-") /(.*)/ LF -> line
            | "@" NUMBER ("," "a".."c" ~ 1..2)? LF
        NUMBER.2: DIGIT{2}
        %import common (DIGIT, LF)"#;
    let sums = "start: INT (\"+\" INT)*\n%import common.INT\n%ignore \" \"";
    for (syntax, definition, good, bad) in [
        ("lark", edits, "<< A/b\n+\t\"é\\\n@12,ac\n>>", "<< a/b\n+x\ny\n>>"),
        ("lark", edits, "<< a/b\n@12\n", "<< a/b\n@12,abc\n"),
        ("lark", sums, " 12 +3 ", "1 2"),
        ("regex", r"\d+|no", "42", "42no"),
    ] {
        assert!(allows(syntax, definition, good), "{good}");
        assert!(!allows(syntax, definition, bad), "{bad}");
    }
    assert!(allows("lark", r#"start: "(" start? ")""#, "recursion is left to the model"));
}
