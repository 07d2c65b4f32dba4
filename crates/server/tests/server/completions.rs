//! Completions, as evaluation harnesses and training loops use it, and the tokenizer's routes.

use serde_json::{Value, json};

use crate::client::{COMPLETIONS, MESSAGES, Running, asking, joined};
use crate::scripted::{BOS, END};

#[test]
fn echo_scores_every_prompt_token_even_when_it_is_cached() {
    let server = Running::saying("ab");
    let prompts = [vec![b'x'; 200], b"xaz".to_vec()];
    let body = json!({"prompt": prompts, "echo": true, "logprobs": 1, "max_tokens": 1});
    let reply = server.whole(COMPLETIONS, &body);
    assert_eq!(reply["choices"], server.whole(COMPLETIONS, &body)["choices"]);
    assert_eq!(reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().len(), 201);
    assert_eq!(reply["usage"]["prompt_tokens"], 203);

    let (choice, logprobs) = (&reply["choices"][1], &reply["choices"][1]["logprobs"]);
    assert_eq!((&choice["index"], &choice["text"]), (&json!(1), &json!("xaza")));
    assert_eq!(logprobs["tokens"], json!(["x", "a", "z", "a"]));
    let (scores, tops) = (&logprobs["token_logprobs"], &logprobs["top_logprobs"]);
    assert!(scores[0].is_null() && tops[0].is_null());
    assert_eq!(tops[1], json!({"a": scores[1]}));
    assert!(tops[2]["b"].as_f64() > scores[2].as_f64());
}

#[test]
fn offsets_count_the_characters_of_the_text() {
    let server = Running::saying("ab");
    let body = json!({"prompt": "é!", "echo": true, "logprobs": 0, "max_tokens": 2});
    let choice = &server.whole(COMPLETIONS, &body)["choices"][0];
    assert_eq!(choice["text"], "é!ab");
    let tokens = json!(["<s>", r"bytes:\xc3", r"bytes:\xa9", "!", "a", "b"]);
    assert_eq!(choice["logprobs"]["tokens"], tokens);
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 0, 1, 1, 2, 3]));

    let chunks = server.stream(COMPLETIONS, &body).events();
    assert_eq!(joined(&chunks, "/choices/0/text"), "é!ab");
    let lists = chunks.iter().filter_map(|c| c.pointer("/choices/0/logprobs/tokens")?.as_array());
    assert_eq!(lists.flatten().cloned().collect::<Value>(), tokens);

    let scored = json!({"prompt": "xy", "echo": true, "logprobs": 0, "max_tokens": 0});
    let choice = &server.whole(COMPLETIONS, &scored)["choices"][0];
    assert_eq!(choice["logprobs"]["tokens"], json!(["<s>", "x", "y"]));
}

#[test]
fn choices_are_numbered_by_prompt_and_then_by_sample() {
    let body = json!({"prompt": ["x", "<|im_end|>"], "n": 2, "return_token_ids": true});
    let reply = Running::saying("a").whole(COMPLETIONS, &body);
    for (index, last) in [120, 120, END, END].into_iter().enumerate() {
        let choice = &reply["choices"][index];
        assert_eq!(choice["prompt_token_ids"], json!([BOS, last]));
        assert_eq!(choice["token_ids"], json!([b'a', END]));
    }
    assert_eq!(reply["usage"]["total_tokens"], 4 + 8);
}

#[test]
fn a_load_generator_gets_every_token_that_it_asks_for() {
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let body =
        json!({"prompt": [1], "max_tokens": 9, "ignore_eos": true, "stream_options": options});
    let chunks = Running::saying("a").stream(COMPLETIONS, &body).events();
    let counts: Vec<_> =
        chunks.iter().filter_map(|c| c["usage"]["completion_tokens"].as_u64()).collect();
    assert!(counts.is_sorted() && counts.len() == chunks.len() - 1, "{counts:?}");
    assert_eq!((counts[0], counts[1], counts.last()), (0, 1, Some(&9)));
}

#[test]
fn bad_prompts_are_refused() {
    let server = Running::saying("a");
    for prompt in [json!(null), json!([]), json!([9999]), json!([-1]), json!(["a", 1]), json!({})] {
        server.post(COMPLETIONS, &json!({"prompt": prompt})).expect(400);
    }
    server.post(COMPLETIONS, &json!({"prompt": "a", "suffix": "b"})).expect(400);
    server.post(COMPLETIONS, &json!({"prompt": "a", "best_of": 2})).expect(400);
}

#[test]
fn the_tokenizer_is_served_under_both_sets_of_names() {
    let server = Running::saying("a");
    let tokens = |body| server.whole("/tokenize", &body)["tokens"].clone();
    assert_eq!(tokens(json!({"prompt": "é"})), json!([BOS, 0xc3, 0xa9]));
    assert_eq!(tokens(json!({"prompt": "a", "add_special_tokens": false})), json!([b'a']));
    assert_eq!(tokens(json!({"content": "a<|im_end|>"})), json!([b'a', END]));
    let text = server.whole("/detokenize", &json!({"tokens": [0xc3, 0xa9, END]}));
    assert_eq!(text, json!({"prompt": "é<|im_end|>", "content": "é<|im_end|>"}));
    server.post("/detokenize", &json!({"tokens": [9999]})).expect(400);

    let info = server.get("/tokenizer_info").expect(200);
    assert_eq!((&info["eos_token"], &info["pad_token"]), (&json!("<|im_end|>"), &Value::Null));
    assert_eq!(info["chat_template"], include_str!("template.jinja"));
}

#[test]
fn a_flood_of_text_is_never_tokenized_whole() {
    let server = Running::saying("Hi");
    let text = "a ".repeat(9 << 20);
    for more in [json!({"echo": true, "logprobs": 1}), json!({"return_token_ids": true})] {
        let error = server.post(COMPLETIONS, &asking(COMPLETIONS, &text, more)).expect(400);
        let message = error["error"]["message"].as_str().unwrap();
        assert!(message.contains("at least 65504;"), "{message}");
    }
    let counted = asking(MESSAGES, &text, json!({}));
    for (route, body) in
        [("/tokenize", json!({"prompt": text})), ("/v1/messages/count_tokens", counted)]
    {
        let error = server.post(route, &body).expect(400);
        assert_eq!(error["error"]["message"], "there are more tokens than the limit of 1048576");
    }
    assert_eq!(server.whole("/tokenize", &json!({"content": &text[..5000]}))["count"], 5000);
}
