//! How each family writes reasoning and tool calls.
//!
//! A [`Syntax`] says how to recognise a family by its template, how to read its calls, and how to
//! write the grammar of one. All else is shared.

mod gemma;
mod harmony;
pub(crate) mod hermes;
mod llama;
mod mistral;
mod qwen_xml;

use crate::grammar::{Lark, Unenforceable};
use crate::parser::{Reader, Reading};
use crate::schema::Schema;

/// The more particular come first.
const SYNTAXES: [&Syntax; 8] = [
    &harmony::SYNTAX,
    &gemma::SYNTAX,
    &qwen_xml::SYNTAX,
    &hermes::SYNTAX,
    &mistral::LIST,
    &mistral::WITH_IDS,
    &mistral::SYNTAX,
    &llama::SYNTAX,
];

const THINKING: [&Thinking; 4] = [
    &harmony::THINKING,
    &gemma::THINKING,
    &mistral::THINKING,
    &Thinking { open: "<think>", close: "</think>" },
];

/// One way to write tool calls.
pub(crate) struct Syntax {
    /// What a template of this family writes for a call of a tool named `probe`.
    pub signs: &'static [&'static str],
    pub layout: Layout,
    /// What calls start with. Grammars write the first, and the others are slips that models make.
    pub openers: &'static [&'static str],
    /// Reads from an opener to the end of what it opens.
    pub read: for<'a> fn(&'a mut Reader) -> Reading<'a, Option<()>>,
    /// What stands between the opener and the first call.
    pub before: &'static str,
    /// What stands between two calls, if a reply can hold two.
    pub between: Option<&'static str>,
    /// What follows the last call.
    pub after: &'static str,
    /// The grammar of one call, from the tool's name and the schema of its arguments.
    pub grammar: fn(&mut Lark<'_>, &str, &Schema<'_>) -> Result<String, Unenforceable>,
    /// Tokens that end a message but not the model's turn.
    pub message_ends: &'static [&'static str],
}

/// Where in a reply the calls stand.
pub(crate) enum Layout {
    /// Among its text.
    Anywhere,
    /// At its start or not at all, since only their look marks them out.
    Alone,
    /// The reply is several messages, each with a header that says what it is.
    Channels {
        /// Reads the whole reply.
        read: for<'a> fn(&'a mut Reader) -> Reading<'a, ()>,
        /// The header of text.
        answer: &'static str,
    },
}

impl Syntax {
    /// The syntax in which a template wrote `rendered`, a conversation with a call of `probe`.
    pub fn recognise(rendered: &str) -> Option<&'static Self> {
        SYNTAXES.into_iter().find(|syntax| syntax.signs.iter().all(|sign| rendered.contains(sign)))
    }
}

/// The tags around reasoning.
pub(crate) struct Thinking {
    pub open: &'static str,
    pub close: &'static str,
}

impl Thinking {
    /// The tags that a template's source mentions.
    pub fn recognise(source: &str) -> Option<&'static Self> {
        THINKING.into_iter().find(|tags| source.contains(tags.open) || source.contains(tags.close))
    }
}
