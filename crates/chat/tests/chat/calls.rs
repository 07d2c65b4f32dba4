use serde_json::json;
use volano_chat::{Event, FinishReason, Message, Request, ResponseFormat, ToolChoice};

use crate::families::*;
use crate::fixture::*;

const NOW: &str = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";

fn auto() -> Request {
    choosing(ToolChoice::Auto)
}

#[test]
fn every_syntax_parses_the_same_under_every_chunking() {
    for (family, reply) in EDITS {
        let (message, reason) = family.parse(&auto(), reply);
        let reasoning = if reply.contains("Hm.") { "Hm." } else { "" };
        assert_eq!(calls(&message), json!([["edit", edit_arguments()]]), "{reply}");
        assert_eq!((&*message.reasoning, &*message.content), (reasoning, ""), "{reply}");
        assert_eq!(reason, FinishReason::ToolCalls);
    }
}

#[test]
fn calls_follow_text_and_each_other() {
    for (family, reply) in [
        (HERMES, format!("So.\n{NOW}\n{NOW}")),
        (TOOLLESS, format!("So.{NOW}{NOW}")),
        (XML, "</think>So.\n\n<function=now>\n</function>\n<tool_call><function=now></function>".into()),
        (GEMMA, "So.<|tool_call>call:now{}<tool_call|><|tool_call>call:now{ }<tool_call|>".into()),
        (MISTRAL, "So.[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[ARGS]{}".into()),
        (MISTRAL_LIST, r#"So.[TOOL_CALLS] [{"name": "now", "id": "x"}, {"arguments": "{}", "name": "now"}]"#.into()),
        (HARMONY, "<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|end|><|start|>assistant<|channel|>commentary to=functions.now<|message|>{}".into()),
    ] {
        let (message, reason) = family.parse(&auto(), &reply);
        assert_eq!((calls(&message), &*message.content), (json!([["now", {}], ["now", {}]]), "So."), "{reply}");
        assert_eq!(reason, FinishReason::ToolCalls);
        let (message, reason) = family.parse(&asking(|c| c.single_call = true), &reply);
        assert_eq!((calls(&message), reason), (json!([["now", {}]]), FinishReason::ToolCalls));
    }
}

#[test]
fn arguments_stream_as_they_are_written() {
    for (family, reply) in EDITS {
        let model = family.model();
        let events = model.submit(&auto(), &script(&model, reply)).unwrap().map(Result::unwrap);
        let alone =
            |event: Event| matches!(event, Event::CallArguments { json, .. } if json == "é");
        assert!(events.into_iter().any(alone), "{reply}");
    }
}

#[test]
fn bare_arguments_keep_their_text_and_take_their_types_from_the_schema() {
    for (key, text, expected) in [
        ("text", "00420", json!("00420")),
        ("text", "true", json!("true")),
        ("text", "", json!("")),
        (
            "text",
            "\n    a\n</parameter> b </tool_call>\n",
            json!("\n    a\n</parameter> b </tool_call>\n"),
        ),
        ("line", "420", json!(420)),
        ("line", "many", json!("many")),
        ("note", "None", json!(null)),
        ("note", "12", json!("12")),
        ("unlisted", "{\"a\": 1}", json!({ "a": 1 })),
    ] {
        let reply = format!(
            "</think><tool_call>\n<function=edit>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
        );
        assert_eq!(calls(&XML.parse(&auto(), &reply).0), json!([["edit", { key: expected }]]));
    }
    let reply = "<|tool_call>call:edit{a:{<|\"|>b:c<|\"|>:[1.5,None,{}]},text:<|\"|>00420<|\"|>}<tool_call|>";
    let expected = json!({ "a": { "b:c": [1.5, null, {}] }, "text": "00420" });
    assert_eq!(calls(&GEMMA.parse(&auto(), reply).0), json!([["edit", expected]]));
}

#[test]
fn a_draft_in_reasoning_is_text_unless_it_ends_the_turn() {
    let unfinished = "<tool_call>{\"name\": \"now\", \"arguments\": {\"a\": \"";
    for draft in [NOW, unfinished, "<tool_call>"] {
        let (message, reason) = HERMES.parse(&auto(), &format!("<think>Try {draft}</think>No."));
        assert_eq!((calls(&message), reason), (json!([]), FinishReason::EndOfTurn));
        assert_eq!((message.reasoning, &*message.content), (format!("Try {draft}"), "No."));
    }
    let (message, reason) = HERMES.parse(&auto(), &format!("<think>{NOW}? Yes.\n{NOW}\n"));
    assert_eq!((calls(&message), reason), (json!([["now", {}]]), FinishReason::ToolCalls));
    assert_eq!(message.reasoning, format!("{NOW}? Yes."));
}

#[test]
fn what_only_looks_like_a_call_is_text() {
    for (family, reply) in [
        (HERMES, " Use <tool_call> tags. \n"),
        (TOOLLESS, "a <tool_ca"),
        (LLAMA, r#"{"name": "Ada", "parameters": {}}"#),
        (LLAMA, r#"Like {"name": "now", "parameters": {}}"#),
    ] {
        let (message, reason) = family.parse(&auto(), reply);
        assert_eq!((&*message.content, reason), (reply, FinishReason::EndOfTurn));
    }
    let spelt_out = [bytes(NOW), vec![CLOSE]].concat();
    assert_eq!(answer(&HERMES.model(), &auto(), &spelt_out).0.content, NOW);
}

#[test]
fn a_call_that_is_cut_short_anywhere_is_never_complete() {
    for (family, reply) in EDITS {
        let model = family.model();
        let script = script(&model, reply);
        for length in 1..script.len() {
            let request = Request { max_tokens: Some(length), ..auto() };
            assert_eq!(answer(&model, &request, &script).1.reason, FinishReason::MaxTokens);
            let required = Request { max_tokens: Some(length), ..choosing(ToolChoice::Required) };
            assert_eq!(answer(&model, &required, &script).0.content, "", "{reply}");
            let (message, finish) =
                answer(&model, &auto(), &[&script[..length], &[CLOSE]].concat());
            match finish.reason {
                FinishReason::ToolCalls => assert_eq!(calls(&message)[0][1], edit_arguments()),
                FinishReason::BrokenCall => assert_eq!(message.tool_calls.len(), 1),
                _ => assert_eq!(message.tool_calls, []),
            }
        }
    }
}

#[test]
fn the_head_of_a_call_that_is_cut_short_is_not_text() {
    let model = HERMES.model();
    let request = Request { max_tokens: Some(9), ..auto() };
    assert_eq!(answer(&model, &request, &script(&model, &format!("So.{NOW}"))).0.content, "So.");
}

#[test]
fn the_parser_starts_where_the_prompt_leaves_off() {
    let split = |family: Family, thinking, reply| {
        let (message, _) = family.parse(&asking(|c| c.thinking = thinking), reply);
        [message.reasoning, message.content]
    };
    assert_eq!(split(XML, None, "a\n\nb\n</think>\n\n c"), ["a\n\nb", " c"]);
    assert_eq!(split(XML, Some(false), "a"), ["", "a"]);
    assert_eq!(split(HERMES, None, "\n<think>a</think>b"), ["a", "b"]);
    assert_eq!(split(HERMES, None, "\na"), ["", "\na"]);
    let channels =
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b";
    assert_eq!(split(HARMONY, None, channels), ["a", "b"]);
}

#[test]
fn reasoning_is_counted_and_stop_strings_apply_only_to_text() {
    let model = HERMES.model();
    let request = Request { stop: vec!["now".to_owned()], ..auto() };
    let (message, finish) =
        answer(&model, &request, &script(&model, &format!("<think>now</think>no{NOW}w now!")));
    assert_eq!(
        (&*message.reasoning, &*message.content, message.tool_calls.len()),
        ("now", "now ", 1)
    );
    assert_eq!((finish.reason, finish.reasoning_tokens), (FinishReason::Stop("now".to_owned()), 5));
}

#[test]
fn tags_are_banned_once_reasoning_is_over_and_calls_when_forbidden() {
    let model = HERMES.model();
    let greedy = |mut request: Request, reply| {
        request.sampling.temperature = Some(0.0);
        answer(&model, &request, &script(&model, reply)).0.content
    };
    // Denied its favourite, the model takes the first token.
    assert_eq!(greedy(auto(), "<think>a</think>b<think></think>"), "b\0\0");
    assert_eq!(greedy(asking(|c| c.thinking = Some(false)), "<think>a"), "\0a");
    assert_eq!(greedy(choosing(ToolChoice::None), "<tool_call>a"), "\0a");
}

#[test]
fn a_model_that_was_only_told_of_calls_is_forced_to_make_one() {
    let (request, twice) = (choosing(ToolChoice::Required), format!("{NOW}\n{NOW}"));
    for (family, count) in [(HERMES, 2), (TOOLLESS, 1)] {
        let model = family.model();
        let (message, finish) = answer(&model, &request, &script(&model, &twice));
        assert_eq!((message.tool_calls.len(), finish.reason), (count, FinishReason::ToolCalls));
    }
}

#[test]
fn a_continued_message_goes_on_as_text() {
    let request = asking(|c| {
        c.messages.push(Message::assistant("It is <|close|> "));
        c.continues = true;
    });
    for (family, _) in EDITS {
        let prompt = family.model().chat.codec().encode(&request.prompt).unwrap();
        assert!(prompt.ends_with(&bytes("assistant:It is <|close|> ")), "{family:?}");
        let (message, _) = family.parse(&request, " so.");
        assert_eq!((&*message.reasoning, &*message.content), ("", " so."));
    }
}

#[test]
fn reasoning_is_closed_when_its_budget_is_spent() {
    let next = "<|start|>assistant<|channel|>final<|message|>";
    // The closing tag takes the place of the `d`.
    for (family, reply) in [
        (HERMES, "<think>abcdSo.".to_owned()),
        (XML, "abcdSo.".to_owned()),
        (GEMMA, "<|channel>thoughtabcdSo.".to_owned()),
        (HARMONY, format!("<|channel|>analysis<|message|>abcd{next}So.")),
    ] {
        let model = family.model();
        for format in [ResponseFormat::Text, ResponseFormat::Regex("So.".to_owned())] {
            let request = Request { reasoning_budget: Some(3), format, ..auto() };
            let (message, _) = answer(&model, &request, &script(&model, &reply));
            assert_eq!((&*message.reasoning, &*message.content), ("abc", "So."), "{reply}");
        }
    }
    let request = Request { reasoning_budget: Some(3), ..auto() };
    for reply in ["No thought at all.", "<think>a</think>No thought at all."] {
        assert_eq!(HERMES.parse(&request, reply).0.content, "No thought at all.");
    }
}
