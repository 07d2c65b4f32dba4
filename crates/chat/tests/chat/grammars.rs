use serde_json::{Value, json};
use volano_chat::{FinishReason, Message, Refusal, Request, ResponseFormat, Tool, ToolChoice};

use crate::families::*;
use crate::scripted::Scripted;

/// Whether the grammar of `request` lets the model write `reply` and end its turn.
fn allows(model: &Scripted, request: &Request, reply: &str) -> bool {
    let mut grammar = model.chat.grammar(request).unwrap().unwrap();
    script(model, reply).into_iter().all(|id| {
        let mask = grammar.mask().unwrap().unwrap();
        mask[id as usize / 32] >> (id % 32) & 1 == 1 && grammar.accept(id).is_ok()
    })
}

fn formatted(format: ResponseFormat) -> Request {
    Request { format, max_tokens: Some(600), ..Request::chat([Message::user("Go")]) }
}

fn strictly(schema: Value) -> ResponseFormat {
    ResponseFormat::JsonSchema { schema, strict: true }
}

fn requiring(tools: Vec<Tool>) -> Request {
    asking(|c| (c.tools, c.tool_choice) = (tools, ToolChoice::Required))
}

#[test]
fn a_required_call_is_written_as_the_family_writes_it() {
    let strict = asking(|c| c.tools[0].strict = true);
    for (family, reply) in EDITS {
        let model = family.model();
        for request in [
            choosing(ToolChoice::Required),
            choosing(ToolChoice::Named("edit".into())),
            strict.clone(),
        ] {
            assert!(allows(&model, &request, reply), "{reply}");
            assert!(!allows(&model, &request, &reply.replace('7', "x")), "{reply}");
            assert!(!allows(&model, &request, &reply.replace("true", "1")), "{reply}");
            assert!(!allows(&model, &request, &reply.replace("edit", "exit")), "{reply}");
        }
        assert!(!allows(&model, &choosing(ToolChoice::Named("now".into())), reply));
    }
}

#[test]
fn counts_may_be_written_with_a_point() {
    for (most, fits) in [(6.0, true), (5.0, false)] {
        let mut tools = tools();
        tools[0].parameters["properties"]["text"]["maxLength"] = most.into();
        tools[0].strict = true;
        for (family, reply) in EDITS {
            assert_eq!(allows(&family.model(), &requiring(tools.clone()), reply), fits, "{reply}");
        }
    }
}

#[test]
fn a_grammar_allows_the_habits_that_templates_teach() {
    let flag =
        requiring(vec![tool("now", json!({ "properties": { "a": { "type": "boolean" } } }))]);
    for (family, reply) in [
        (
            XML,
            "</think><tool_call>\n<function=now>\n<parameter=a>\nTrue\n</parameter>\n</function>\n</tool_call>",
        ),
        (MISTRAL_LIST, r#"[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "a1b2c3d4e"}]"#),
        (HARMONY, " to=functions.now<|channel|>commentary json<|message|>{}"),
    ] {
        assert!(allows(&family.model(), &flag, reply), "{reply}");
    }
}

#[test]
fn a_model_with_nothing_to_say_still_makes_a_valid_call() {
    let schema = json!({ "type": "object", "required": ["zeta", "alpha"], "properties": {
        "zeta": { "type": "array", "minItems": 1, "maxItems": 2, "items": { "enum": [1, "x", null] } },
        "alpha": { "enum": ["00420", "b"] },
    }});
    for (family, reply) in EDITS {
        let model = family.model();
        let mut request = requiring(vec![Tool { strict: true, ..tool("pick", schema.clone()) }]);
        request.max_tokens = Some(3000);
        for seed in 0..4 {
            request.sampling.seed = Some(seed);
            // The script has the model think, where it can, and then try to end its turn.
            let thought = ["</think>", "assistant", "<channel|>", "[/THINK]"]
                .iter()
                .find_map(|close| Some(&reply[..reply.find(close)? + close.len()]));
            let (message, finish) =
                answer(&model, &request, &script(&model, thought.unwrap_or("")));
            assert_eq!(finish.reason, FinishReason::ToolCalls, "{message:?}");
            for call in calls(&message).as_array().unwrap() {
                assert!(
                    call[0] == "pick" && (call[1]["alpha"] == "00420" || call[1]["alpha"] == "b"),
                    "{call}"
                );
                assert!(matches!(call[1]["zeta"].as_array().unwrap().len(), 1 | 2), "{call}");
            }
        }
    }
}

#[test]
fn strict_tools_leave_text_free_and_none_forbids_a_call_in_channels() {
    let strict = asking(|c| c.tools[0].strict = true);
    for (family, reply) in [
        (HERMES, "Hi"),
        (TOOLLESS, "a <tool"),
        (LLAMA, "Hi {"),
        (HARMONY, "<|channel|>final<|message|>Hi"),
    ] {
        assert!(allows(&family.model(), &strict, reply), "{reply}");
        assert!(!allows(&family.model(), &choosing(ToolChoice::Required), reply), "{reply}");
    }
    assert!(!allows(&HARMONY.model(), &choosing(ToolChoice::None), EDITS[3].1));
}

#[test]
fn each_response_format_is_enforced() {
    let model = TOOLLESS.model();
    let ordered = json!({ "properties": { "zeta": {}, "alpha": {} }, "required": ["alpha", "zeta"], "type": "object" });
    for (format, good, bad) in [
        (ResponseFormat::JsonObject, "{\n  \"a\": [1]\n}", "[1]"),
        (ResponseFormat::JsonObject, "{}", &*format!("{{{}}}", " ".repeat(99))),
        (strictly(ordered), r#"{"zeta": 1, "alpha": 2}"#, r#"{"alpha": 2, "zeta": 1}"#),
        (ResponseFormat::Regex(r"\d+/\d+".into()), "3/4", "3/"),
        (ResponseFormat::Lark("start: \"(\" start? \")\"".into()), "(())", "(()"),
    ] {
        let request = formatted(format);
        assert!(allows(&model, &request, good) && !allows(&model, &request, bad), "{good}");
    }
}

#[test]
fn the_constraint_starts_after_thinking() {
    let request = formatted(strictly(json!({ "type": "integer" })));
    for (family, reply) in [
        (HERMES, "<think>\nFree {\n</think>\n\n42"),
        (XML, "Free {</think>42"),
        (GEMMA, "<|channel>thought\nFree {<channel|>42"),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Free {<|end|><|start|>assistant<|channel|>final<|message|>42",
        ),
    ] {
        let (message, reason) = family.parse(&request, reply);
        assert_eq!(
            (&*message.reasoning, &*message.content, reason),
            ("Free {", "42", FinishReason::EndOfTurn)
        );
        assert!(!allows(&family.model(), &request, &reply.replace("42", "x")));
    }
    assert!(allows(&HERMES.model(), &request, "42") && !allows(&XML.model(), &request, "42"));
}

#[test]
fn a_response_format_leaves_the_model_free_to_call() {
    let request = Request { format: ResponseFormat::JsonObject, ..choosing(ToolChoice::Auto) };
    for (family, call) in [EDITS[0], EDITS[1], EDITS[5]] {
        let model = family.model();
        assert!(
            allows(&model, &request, call) && allows(&model, &request, r#"{"name": "Ada"}"#),
            "{call}"
        );
        assert!(!allows(&model, &request, "Hi"));
    }
}

#[test]
fn awkward_schemas_work_and_one_tool_never_fails_the_rest() {
    let long = json!({ "properties": { "text": { "type": "string", "maxLength": 5000 } }, "type": "object" });
    let nested = json!({ "type": "object", "properties": { "a": long, "b": { "type": "string", "pattern": "[0-9]x" } } });
    let model = TOOLLESS.model();
    let request = formatted(strictly(nested.clone()));
    assert!(allows(&model, &request, r#"{"a": {"text": "y"}, "b": "see 4x4"}"#));
    assert!(!allows(&model, &request, r#"{"b": "none"}"#));

    let tree = json!({ "type": "object", "properties": { "left": { "$ref": "#" } } });
    let looping = json!({ "properties": { "a": { "$ref": "#/$defs/a" } }, "$defs": { "a": { "anyOf": [{ "$ref": "#/$defs/a" }, { "$ref": "#/$defs/a" }] } } });
    let others = [
        json!({ "type": "object", "properties": {} }),
        json!({ "type": "object", "properties": { "a": { "type": "string", "pattern": "(?=x)" }, "b": true } }),
        json!({ "type": "object", "properties": { "a": { "$ref": "#/missing" } }, "required": ["a", "b"] }),
        json!({ "properties": 3, "required": 4 }),
        nested,
        tree,
        looping,
    ];
    let others = others.into_iter().enumerate().map(|(i, schema)| tool(&format!("t{i}"), schema));
    let request = requiring(others.chain(tools()).collect());
    for (family, reply) in EDITS {
        assert!(allows(&family.model(), &request, reply), "{reply}");
    }
}

#[test]
fn a_strict_schema_is_refused_with_the_path_of_the_keyword() {
    for (keyword, inner) in [
        ("uniqueItems", json!({ "type": "array", "minItems": 1, "uniqueItems": true })),
        ("pattern", json!({ "type": "string", "pattern": "(?=x)" })),
        ("format", json!({ "type": "string", "format": "colour" })),
    ] {
        let schema = json!({ "type": "object", "properties": { "ok": {}, "a": inner } });
        let as_tool = requiring(vec![Tool { strict: true, ..tool("t", schema.clone()) }]);
        for family in [HERMES, XML, GEMMA] {
            for request in [&formatted(strictly(schema.clone())), &as_tool] {
                let error = family.model().chat.submit(request).err().unwrap();
                assert!(
                    error.to_string().starts_with(&format!("#/properties/a/{keyword} in")),
                    "{error}"
                );
            }
        }
    }
}

#[test]
fn a_bad_grammar_or_choice_is_a_bad_request() {
    let model = HERMES.model();
    for request in [
        formatted(ResponseFormat::Regex("(".into())),
        formatted(ResponseFormat::Lark("start: missing".into())),
        formatted(ResponseFormat::Lark(format!("start: {}", "(".repeat(100_000)))),
        formatted(strictly(json!("object"))),
        formatted(strictly(json!({ "type": "integer", "minimum": 2, "maximum": 1 }))),
        choosing(ToolChoice::Named("absent".into())),
        requiring(Vec::new()),
        requiring(vec![tool("two words", Value::Null)]),
        requiring(vec![tool("t", json!("object"))]),
    ] {
        assert_eq!(model.chat.submit(&request).err().unwrap().refusal(), Refusal::BadRequest);
    }
}

#[test]
fn a_long_chain_of_references_does_not_overflow_the_stack() {
    let model = HERMES.model();
    let rules = |count: usize| {
        let links = (0..count).map(|i| format!("r{i}: ((r{}))\n", i + 1));
        let source = format!("start: r0\n{}r{count}: \"a\"", links.collect::<String>());
        formatted(ResponseFormat::Lark(source))
    };
    assert!(allows(&model, &rules(5000), "a"));
    let error = model.chat.grammar(&rules(30_000)).unwrap_err().to_string();
    assert!(error.contains("the limit of 65,536 parts"), "{error}");

    let link = |i: usize| json!({ "$ref": format!("#/$defs/d{i}") });
    let mut definitions: Value = (0..5000).map(|i| (format!("d{i}"), link(i + 1))).collect();
    definitions["d5000"] = json!({ "type": "null" });
    let schema = json!({ "$ref": "#/$defs/d0", "$defs": definitions });
    assert!(allows(&model, &formatted(strictly(schema)), "null"));

    let names: Vec<_> = (0..3000).map(|i| format!("p{i}")).collect();
    let schema = json!({ "type": "object", "required": names });
    assert!(!allows(&model, &formatted(strictly(schema)), "{}"));
}

fn object_of(count: usize, value: &Value) -> Value {
    let properties: Value = (0..count).map(|i| (format!("p{i}"), value.clone())).collect();
    json!({ "type": "object", "properties": properties })
}

#[track_caller]
fn assert_refused(model: &Scripted, request: &Request, cause: &str) {
    let error = model.chat.grammar(request).unwrap_err();
    assert_eq!(error.refusal(), Refusal::BadRequest);
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn what_would_be_slow_to_compile_is_refused() {
    let text = json!({ "type": "string" });
    let mut counted = object_of(170, &text);
    counted["minProperties"] = 1.into();
    counted["additionalProperties"] = false.into();
    let patterns = json!({ "patternProperties": object_of(300, &text)["properties"] });
    let nested = object_of(200, &object_of(100, &text));
    for schema in [object_of(30_000, &text), nested, counted, patterns] {
        let model = HERMES.model();
        assert_refused(&model, &formatted(strictly(schema)), "the limit of 65,536 parts");
    }
    let literals: String = (0..70_000).map(|i| format!(" \"{i}\"")).collect();
    let request = formatted(ResponseFormat::Lark(format!("start:{literals}")));
    assert_refused(&HERMES.model(), &request, "the limit of 65,536 parts");
}

#[test]
fn hundreds_of_tools_are_within_the_limit() {
    let many = (0..215).map(|i| {
        let kind = |j: usize| json!({ "type": (["string", "integer", "boolean"][j % 3]) });
        let properties: Value = (0..12).map(|j| (format!("p{i}_{j}"), kind(j))).collect();
        Tool { strict: true, ..tool(&format!("t{i}"), json!({ "properties": properties })) }
    });
    let request = requiring(many.chain(tools()).collect());
    for (family, reply) in EDITS {
        assert!(allows(&family.model(), &request, reply), "{reply}");
    }
}

#[test]
fn a_schema_that_must_contain_itself_is_refused() {
    let list =
        |next| json!({ "type": "object", "properties": { "next": next }, "required": ["next"] });
    let itself = json!({ "$ref": "#" });
    let ending = list(json!({ "anyOf": [itself, { "type": "null" }] }));
    assert!(allows(&TOOLLESS.model(), &formatted(strictly(ending)), r#"{"next": {"next": null}}"#));
    let items = json!({ "type": "array", "items": itself, "minItems": 1 });
    for schema in [json!({ "anyOf": [itself] }), items, list(itself)] {
        for family in [TOOLLESS, XML, HARMONY] {
            assert_refused(&family.model(), &formatted(strictly(schema.clone())), "contain itself");
        }
    }
}

#[test]
fn only_allowed_tools_can_be_called() {
    for (family, reply) in EDITS {
        let model = family.model();
        for required in [false, true] {
            let allowing =
                |name: &str| choosing(ToolChoice::Allowed { names: vec![name.into()], required });
            assert!(allows(&model, &allowing("edit"), reply), "{reply}");
            assert!(!allows(&model, &allowing("now"), reply), "{reply}");
            assert_refused(&model, &allowing("absent"), "not among the tools");
        }
    }
}

#[test]
fn a_pattern_that_the_model_is_not_shown_binds_a_string_in_every_syntax() {
    let bound = |pattern| {
        asking(|c| {
            let mut schema = c.tools[0].parameters.clone();
            schema["properties"]["text"]["pattern"] = json!(pattern);
            c.tools[0].enforced = Some(schema);
        })
    };
    for (family, reply) in EDITS {
        let model = family.model();
        for (pattern, fits) in [
            (r#"^(?:.+"\}\n)$"#, true),
            ("é", true),
            ("^é", false),
            (r"\}$", false),
            ("a/b", false),
        ] {
            assert_eq!(allows(&model, &bound(pattern), reply), fits, "{pattern} in {reply}");
        }
        let read = |request: Request| model.chat.codec().encode(&request.prompt).unwrap();
        assert_eq!(read(bound("é")), read(asking(|_| {})));
    }
}
