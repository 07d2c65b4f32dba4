//! Prints a reply as it comes, and then what it took.

use std::{
    io::{self, Write},
    mem::{replace, take},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use volano::{Drafts, Error, Event, Finish, FinishReason, Message, Model, Request, Traffic};

use crate::{Failure, loading::Meter, note, streamed::Streamed};

/// How long an interruption may go unnoticed while the model is silent.
const PATIENCE: Duration = Duration::from_millis(50);

/// Returns what it printed, which is only part of the reply if `interrupted` was set. Reasoning
/// goes to standard error, so that a pipe gets the answer alone.
pub fn print(
    model: &Model,
    request: &Request,
    interrupted: &AtomicBool,
) -> Result<Message, Failure> {
    let before = model.statistics().experts;
    let mut reply = model.submit(request)?;
    let mut out = io::stdout().lock();
    let mut meter = Meter::default();
    let mut printed = Message::assistant("");
    let mut is_reasoning = false;
    let ending = loop {
        if interrupted.load(Ordering::Relaxed) {
            break Ok("stopped".to_owned());
        }
        let event = match reply.next_within(PATIENCE) {
            Some(Ok(event)) => event,
            Some(Err(error)) => break Err(Error::from(error)),
            None => continue,
        };
        printed.absorb(&event);
        match event {
            Event::Prefill { done, total } => meter.count("reading", done, total),
            Event::Reasoning(text) => {
                if !replace(&mut is_reasoning, true) {
                    note("[reasoning]");
                }
                let _ = io::stderr().write_all(text.as_bytes());
            }
            Event::Text(text) => {
                if take(&mut is_reasoning) {
                    note("\n[answer]");
                }
                out.write_all(text.as_bytes())?;
                out.flush()?;
            }
            Event::Finished(finish) => break Ok(statistics(&finish, model, request, before)),
            _ => {}
        }
    };
    drop(meter);
    if is_reasoning {
        note("");
    }
    if !printed.content.is_empty() && !printed.content.ends_with('\n') {
        writeln!(out)?;
    }
    note(format_args!("[{}]", ending?));
    Ok(printed)
}

/// `before` is what the caches of experts had done before the request.
fn statistics(finish: &Finish, model: &Model, request: &Request, before: Traffic) -> String {
    let Finish { prompt_tokens, generated_tokens, .. } = *finish;
    let waited = finish.first_token_time.as_secs_f64();
    let among = |count, kind| if count > 0 { format!(" ({count} {kind})") } else { String::new() };
    let (cached, reasoning) =
        (among(finish.cached_tokens, "cached"), among(finish.reasoning_tokens, "reasoning"));
    let mut line = format!(
        "read {prompt_tokens} tokens{cached} in {waited:.2} s, wrote {generated_tokens}{reasoning}"
    );
    if generated_tokens > 1 {
        // The first token comes with the prompt.
        let rate = (generated_tokens - 1) as f64 / finish.decode_time.as_secs_f64();
        line += &format!(" at {rate:.1} tok/s");
    }
    if let Drafts { checked: checked @ 1.., accepted } = finish.drafts {
        line += &format!(", {accepted} of {checked} drafts accepted");
    }
    let computed = prompt_tokens - finish.cached_tokens + generated_tokens;
    let streamed = Streamed::new(model.statistics().experts - before, computed);
    line.extend(streamed.map(|streamed| format!(", {streamed}")));
    let temperature = request.sampling.temperature.unwrap_or(model.codec().sampling().temperature);
    line += &format!(", temperature {temperature}");
    let seed = request.sampling.seed.filter(|_| temperature > 0.0);
    line.extend(seed.map(|seed| format!(", seed {seed}")));
    line + match finish.reason {
        FinishReason::MaxTokens => "; cut short by --max-tokens",
        FinishReason::ContextFull => "; cut short because the context is full",
        FinishReason::BrokenCall => "; broken off in a tool call",
        FinishReason::EndOfTurn | FinishReason::ToolCalls | FinishReason::Stop(_) => "",
    }
}
