//! The APIs, and what their requests and replies have in common.

mod blocks;
mod chat;
mod choices;
mod completions;
mod content;
mod messages;
mod options;
mod responses;

use std::{iter::repeat_with, time::SystemTime};

use volano_chat::{Event, Finish, FinishReason};

pub use chat::conversation as chat_conversation;
pub use messages::{Messages, count_tokens};
pub use responses::Responses;

pub type ChatCompletions = choices::Choices<chat::ChatStyle>;
pub type Completions = choices::Choices<completions::TextStyle>;

fn fresh_id(prefix: &str) -> String {
    prefix.chars().chain(repeat_with(fastrand::alphanumeric).take(24)).collect()
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Watches one reply's events for how it ends.
#[derive(Default)]
struct Ending {
    finish: Option<Finish>,
    in_call: bool,
}

impl Ending {
    fn absorb(&mut self, event: &Event) {
        match event {
            Event::CallStart { .. } => self.in_call = true,
            Event::CallEnd { .. } => self.in_call = false,
            Event::Finished(finish) => self.finish = Some(finish.clone()),
            _ => {}
        }
    }

    fn reason(&self) -> Option<&FinishReason> {
        self.finish.as_ref().map(|finish| &finish.reason)
    }

    /// Whether the reply is incomplete, as it also is if the model stopped in the middle of a call.
    fn is_cut_short(&self) -> bool {
        self.reason().is_some_and(|reason| {
            self.in_call || matches!(reason, FinishReason::MaxTokens | FinishReason::ContextFull)
        })
    }

    /// One of the counts in [`Finish`], which is zero until then.
    fn count(&self, which: fn(&Finish) -> usize) -> usize {
        self.finish.as_ref().map_or(0, which)
    }
}
