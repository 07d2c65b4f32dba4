//! The APIs, and what their requests and replies have in common.

mod blocks;
mod chat;
mod choices;
mod completions;
mod content;
mod media;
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

/// How a reply ended, once it has.
#[derive(Default)]
struct Ending(Option<Finish>);

impl Ending {
    fn absorb(&mut self, event: &Event) {
        if let Event::Finished(finish) = event {
            self.0 = Some(finish.clone());
        }
    }

    fn reason(&self) -> Option<&FinishReason> {
        self.0.as_ref().map(|finish| &finish.reason)
    }

    /// The APIs have no word for a broken call, but it must not pass for a complete one.
    fn is_cut_short(&self) -> bool {
        use FinishReason::{BrokenCall, ContextFull, MaxTokens};
        matches!(self.reason(), Some(MaxTokens | ContextFull | BrokenCall))
    }

    /// One of the counts in [`Finish`], which is zero until then.
    fn count(&self, which: fn(&Finish) -> usize) -> usize {
        self.0.as_ref().map_or(0, which)
    }
}
