//! A reply as blocks of reasoning, text and calls, which is how Responses and Messages see it.

use volano_chat::Event;

use super::Ending;

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Open,
    Complete,
    CutShort,
}

pub struct Block {
    pub index: usize,
    pub kind: Kind,
    /// For a call, its arguments.
    pub text: String,
    pub state: State,
}

/// What has just happened to a block.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Opened,
    Grew(&'a str),
    Closed,
}

/// Only the last block can be open.
#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    pub ending: Ending,
}

impl Blocks {
    pub fn absorb(&mut self, event: &Event, mut report: impl FnMut(&Block, Change<'_>)) {
        self.ending.absorb(event);
        let (kind, text) = match event {
            Event::Reasoning(text) => (Some(Kind::Reasoning), text.as_str()),
            Event::Text(text) => (Some(Kind::Text), text.as_str()),
            Event::CallStart { id, name, .. } => {
                (Some(Kind::Call { id: id.clone(), name: name.clone() }), "")
            }
            Event::CallArguments { json, .. } => (None, json.as_str()),
            Event::CallEnd { .. } => return self.close(State::Complete, report),
            Event::Finished(_) if self.ending.is_cut_short() => {
                return self.close(State::CutShort, report);
            }
            Event::Finished(_) => return self.close(State::Complete, report),
            _ => return,
        };
        if let Some(kind) = kind.filter(|kind| self.open().is_none_or(|open| open.kind != *kind)) {
            // A call that is still open was abandoned.
            let in_call = self.open().is_some_and(|open| matches!(open.kind, Kind::Call { .. }));
            self.close(if in_call { State::CutShort } else { State::Complete }, &mut report);
            let index = self.all.len();
            self.all.push(Block { index, kind, text: String::new(), state: State::Open });
            report(&self.all[index], Change::Opened);
        }
        if let Some(block) = self.open().filter(|_| !text.is_empty()) {
            block.text.push_str(text);
            report(block, Change::Grew(text));
        }
    }

    fn open(&mut self) -> Option<&mut Block> {
        self.all.last_mut().filter(|block| block.state == State::Open)
    }

    fn close(&mut self, state: State, mut report: impl FnMut(&Block, Change<'_>)) {
        if let Some(block) = self.open() {
            block.state = state;
            report(block, Change::Closed);
        }
    }
}
