use volano_chat::{Codec, Event, FinishReason, Message, Refusal, Request, RequestError};
use volano_checkpoint::Text;
use volano_program::TokenId;

use crate::fixture::*;
use crate::scripted::Scripted;

/// More than the tokenizers have, as in a model with padding rows.
const VOCABULARY: usize = 320;
const CONTEXT: usize = 64;

fn scripted(text: &Text) -> Scripted {
    Scripted::new(text, VOCABULARY, CONTEXT)
}

fn chat() -> Scripted {
    scripted(&gguf(byte_level(), TEMPLATE))
}

fn request(stop: &[&str]) -> Request {
    let stop = stop.iter().map(ToString::to_string).collect();
    Request { stop, ..Request::chat([Message::user("a")]) }
}

/// The pieces of text in a reply that is `script` and then an end of turn, and why it ended.
fn pieces(script: &[TokenId], stop: &[&str]) -> (Vec<String>, FinishReason) {
    let reply = chat().submit(&request(stop), &[script, &[CLOSE]].concat()).unwrap();
    let mut events: Vec<_> = reply.map(Result::unwrap).collect();
    let Some(Event::Finished(finish)) = events.pop() else { panic!("the reply has no finish") };
    let tokens = events.iter().filter(|event| matches!(event, Event::Token(_)));
    assert_eq!((finish.prompt_tokens, finish.generated_tokens), (5, tokens.count()));
    let texts = events.into_iter().filter_map(|event| match event {
        Event::Text(text) => Some(text),
        _ => None,
    });
    (texts.collect(), finish.reason)
}

#[test]
fn characters_come_whole_and_only_invalid_bytes_are_replaced() {
    assert_eq!(pieces(&bytes("a😀\u{fffd}"), &[]).0, ["a", "😀", "\u{fffd}"]);
    assert_eq!(pieces(&[0x80, 97, 0xe2, 0x82, 98], &[]).0, ["\u{fffd}", "a", "\u{fffd}b"]);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..50 {
        let choices = [b'a', 0x80, 0x9f, 0xa0, 0xc3, 0xe2, 0xed, 0xf0, 0xff];
        let bytes: Vec<_> = (0..20).map(|_| random.choice(choices).unwrap()).collect();
        let script: Vec<_> = bytes.iter().map(|&byte| byte.into()).collect();
        assert_eq!(pieces(&script, &[]).0.concat(), String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn stop_strings_match_across_tokens() {
    let stopped = |text: &str, stop: &str| (text.to_owned(), FinishReason::Stop(stop.to_owned()));
    for (script, stops, expected) in [
        (vec![XE, 78, DY], &["END"][..], stopped("x", "END")),
        (bytes("aabaabaac"), &["aabaac"], stopped("aab", "aabaac")),
        (bytes("abcd"), &["abcd", "c", "bc"], stopped("a", "bc")),
        (bytes("èé!"), &["é"], stopped("è", "é")),
        (vec![97, OPEN, 98], &["ab", "<|open|>"], stopped("a", "<|open|>")),
    ] {
        let (pieces, reason) = pieces(&script, stops);
        assert_eq!((pieces.concat(), reason), expected);
    }
}

#[test]
fn held_text_is_released_when_the_match_fails_or_the_reply_ends() {
    let (pieces, reason) = pieces(&[XE, 78, 97, XE], &["END"]);
    assert_eq!(pieces, ["x", "ENa", "x", "E"]);
    assert_eq!(reason, FinishReason::EndOfTurn);
}

#[test]
fn special_tokens_and_padding_rows_add_no_text() {
    assert_eq!(pieces(&[OPEN, 0xc3, 319, 0xa9, THINK], &[]).0, ["é", "<think>"]);
}

#[test]
fn a_reply_that_is_cut_short_says_so() {
    let mut request = Request { ignore_eos: true, max_tokens: Some(3), ..request(&[]) };
    let (text, finish) = chat().submit(&request, &[97, CLOSE, 98, 99]).unwrap().wait().unwrap();
    assert_eq!((text.as_str(), finish.reason), ("ab", FinishReason::MaxTokens));
    request.max_tokens = Some(1000);
    let (_, finish) = chat().submit(&request, &[]).unwrap().wait().unwrap();
    assert_eq!(finish.reason, FinishReason::ContextFull);
}

#[test]
fn a_message_drops_its_first_word_space_and_a_continuation_keeps_it() {
    let mut text = gguf(sentencepiece(), "a");
    text.end_tokens = vec![98];
    let word = ids(&Codec::new(&text).unwrap(), &["▁ab"])[0];
    for (request, expected) in [(request(&[]), "ab ab"), (Request::raw("a"), " ab ab")] {
        let reply = scripted(&text).submit(&request, &[word, word, 98]).unwrap();
        assert_eq!(reply.wait().unwrap().0, expected);
    }
}

#[test]
fn options_apply_over_the_defaults_of_the_model() {
    let mut text = gguf(byte_level(), TEMPLATE);
    text.sampling.temperature = 0.0;
    text.end_tokens = vec![VOCABULARY as TokenId];
    let chat = scripted(&text);
    let answer = |temperature, seed| {
        let mut request = Request { max_tokens: Some(8), ..request(&[]) };
        request.ignore_eos = seed != Some(0);
        (request.sampling.temperature, request.sampling.seed) = (temperature, seed);
        chat.submit(&request, &[]).unwrap().wait().unwrap().0
    };
    assert_eq!(answer(None, Some(0)), "\0".repeat(8));
    assert_eq!(answer(Some(1.0), Some(1)), answer(Some(1.0), Some(1)));
    assert_ne!(answer(Some(1.0), None), answer(Some(1.0), None));
}

#[test]
fn tokens_carry_their_logprobs() {
    let request = Request { top_logprobs: 2, ..request(&[]) };
    let token = chat().submit(&request, &[97]).unwrap().find_map(|event| match event {
        Ok(Event::Token(token)) => Some(token),
        _ => None,
    });
    assert_eq!(token.unwrap().alternatives, [(97, 0.0), (0, -100.0)]);
}

#[test]
fn bad_requests_are_refused_at_once() {
    let refusal = |request| chat().submit(&request, &[]).err().unwrap();
    assert!(matches!(refusal(request(&[""])), RequestError::StopLength(0)));
    assert!(matches!(refusal(request(&["a"; 65])), RequestError::TooManyStops(65)));
    let overflow = refusal(Request::raw("a".repeat(99))).refusal();
    assert_eq!(overflow, Refusal::ContextOverflow { tokens: 100, context: CONTEXT });
}
