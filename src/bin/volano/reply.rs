//! Prints a reply as it comes, and then what it took.

use std::{
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use volano::{Error, Event, Finish, FinishReason, Model, Request};

use crate::{Failure, loading::Meter, note};

/// How long an interruption may go unnoticed while the model is silent.
const PATIENCE: Duration = Duration::from_millis(50);

/// Returns the text that it printed, which is only part of the reply if `interrupted` was set.
pub fn print(
    model: &Model,
    request: &Request,
    interrupted: &AtomicBool,
) -> Result<String, Failure> {
    let mut reply = model.submit(request)?;
    let mut out = io::stdout().lock();
    let mut meter = Meter::default();
    let mut printed = String::new();
    let ending = loop {
        if interrupted.load(Ordering::Relaxed) {
            break Ok("stopped".to_owned());
        }
        match reply.next_within(PATIENCE) {
            Some(Ok(Event::Prefill { done, total })) => meter.count("reading", done, total),
            Some(Ok(Event::Text(text))) => {
                out.write_all(text.as_bytes())?;
                out.flush()?;
                printed.push_str(&text);
            }
            Some(Ok(Event::Finished(finish))) => break Ok(statistics(&finish, model, request)),
            Some(Err(error)) => break Err(Error::from(error)),
            _ => {}
        }
    };
    drop(meter);
    if !printed.is_empty() && !printed.ends_with('\n') {
        writeln!(out)?;
    }
    note(format_args!("[{}]", ending?));
    Ok(printed)
}

fn statistics(finish: &Finish, model: &Model, request: &Request) -> String {
    let Finish { prompt_tokens, generated_tokens, .. } = *finish;
    let waited = finish.first_token_time.as_secs_f64();
    let mut line =
        format!("read {prompt_tokens} tokens in {waited:.2} s, wrote {generated_tokens}");
    if generated_tokens > 1 {
        // The first token comes with the prompt.
        let rate = (generated_tokens - 1) as f64 / finish.decode_time.as_secs_f64();
        line += &format!(" at {rate:.1} tok/s");
    }
    let temperature = request.sampling.temperature.unwrap_or(model.codec().sampling().temperature);
    line += &format!(", temperature {temperature}");
    let seed = request.sampling.seed.filter(|_| temperature > 0.0);
    line.extend(seed.map(|seed| format!(", seed {seed}")));
    line + match finish.reason {
        FinishReason::MaxTokens => "; cut short by --max-tokens",
        FinishReason::ContextFull => "; cut short because the context is full",
        FinishReason::EndOfTurn | FinishReason::Stop(_) => "",
    }
}
