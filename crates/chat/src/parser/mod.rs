//! Splits a reply into reasoning, text and tool calls as it streams.

pub(crate) mod json;
mod reader;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Context, Poll, Waker};

use crate::shape::{Reasoning, Shape};
use crate::syntax::{Layout, Thinking};
use crate::{Event, Tokenizer};
use reader::Input;
pub(crate) use reader::{Reader, Summary, Symbol};

/// Work that waits for more of the reply.
pub(crate) type Reading<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Drives a [`Reader`] over one reply.
pub(crate) struct Parser {
    reading: Reading<'static, Summary>,
    input: Sender<Input>,
    output: Receiver<Event>,
    summary: Option<Summary>,
}

impl Parser {
    pub fn new(tokenizer: Arc<Tokenizer>, mut shape: Shape) -> Self {
        let ((input, symbols), (events, output)) = (mpsc::channel(), mpsc::channel());
        let mut reader = Reader::new(tokenizer, std::mem::take(&mut shape.tools), symbols, events);
        let reading = Box::pin(async move {
            match shape.syntax.layout {
                Layout::Channels { read, .. } => read(&mut reader).await,
                Layout::Anywhere | Layout::Alone => reply(&mut reader, &shape).await,
            }
            reader.summary
        });
        Self { reading, input, output, summary: None }
    }

    /// The events that one more token settles.
    pub fn push(&mut self, symbols: Vec<Symbol>) -> Vec<Event> {
        self.advance(Input::Token(symbols))
    }

    /// The events that the end of the reply settles.
    pub fn finish(&mut self, cut_short: bool) -> (Vec<Event>, Summary) {
        (self.advance(Input::End { cut_short }), self.summary.unwrap_or_default())
    }

    fn advance(&mut self, input: Input) -> Vec<Event> {
        // Sending fails once the reading is over. Only input can let it go on, so it needs no waker.
        if self.input.send(input).is_ok() {
            let mut context = Context::from_waker(Waker::noop());
            if let Poll::Ready(summary) = self.reading.as_mut().poll(&mut context) {
                self.summary = Some(summary);
            }
        }
        let mut events = Vec::new();
        for event in self.output.try_iter() {
            use Event::{CallArguments, Reasoning, Text};
            match (events.last_mut(), event) {
                (_, Text(more) | Reasoning(more) | CallArguments { json: more, .. })
                    if more.is_empty() => {}
                (Some(Text(text)), Text(more))
                | (Some(Reasoning(text)), Reasoning(more))
                | (Some(CallArguments { json: text, .. }), CallArguments { json: more, .. }) => {
                    text.push_str(&more);
                }
                (_, event) => events.push(event),
            }
        }
        events
    }
}

/// Reads reasoning, if the reply starts with any, and then text and calls.
async fn reply(reader: &mut Reader, shape: &Shape) {
    let thinking = match shape.reasoning {
        Reasoning::Begun(thinking) => Some(thinking),
        Reasoning::Possible(thinking) => reader.eat_spaced(thinking.open).await.then_some(thinking),
        Reasoning::Over(_) | Reasoning::Never => None,
    };
    if let Some(thinking) = thinking {
        let end = reasoning(reader, shape, thinking).await;
        reader.count_reasoning(0..end);
        reader.take_while(|c| c == '\n').await;
    }
    let mut may_call = !reader.tools.is_empty();
    loop {
        // White space before a call is the template's.
        let space = if may_call { reader.space().await } else { String::new() };
        if may_call && calls(reader, shape).await {
            continue;
        }
        if shape.must_call {
            // The grammar allows no text, so this can only be part of an opener.
            return;
        }
        may_call &= matches!(shape.syntax.layout, Layout::Anywhere);
        reader.emit(Event::Text(space));
        let Some(text) = reader.next_shown().await else { return };
        reader.emit(Event::Text(text));
    }
}

/// Reads reasoning, less the line ends that frame it, and gives the index of its end.
async fn reasoning(reader: &mut Reader, shape: &Shape, thinking: &Thinking) -> usize {
    reader.take_while(|c| c == '\n').await;
    loop {
        let line_ends = reader.take_while(|c| c == '\n').await;
        let closed = reader.eat(thinking.close).await;
        let end = reader.at;
        if closed || closing_calls(reader, shape, thinking).await {
            return end;
        }
        reader.emit(Event::Reasoning(line_ends));
        let Some(text) = reader.next_shown().await else { return end };
        reader.emit(Event::Reasoning(text));
    }
}

/// A call inside reasoning is a draft, unless it is complete and the turn ends with it.
async fn closing_calls(reader: &mut Reader, shape: &Shape, thinking: &Thinking) -> bool {
    if reader.tools.is_empty() {
        return false;
    }
    let start = reader.at;
    reader.begin_trial(thinking.close);
    let real = calls(reader, shape).await
        && reader.summary.calls_ended == reader.summary.calls_started
        && reader.at_end_of_turn().await
        && !reader.since(start).contains(thinking.close);
    reader.end_trial(real);
    real
}

/// Reads the calls that come next, and says whether there were any. What starts like a call but
/// names no tool is left to be read as text.
async fn calls(reader: &mut Reader, shape: &Shape) -> bool {
    let first = reader.summary.calls_started;
    while reader.sees(shape.openers()).await {
        let (start, before) = (reader.at, reader.summary.calls_started);
        (shape.syntax.read)(reader).await;
        if reader.summary.calls_started == before {
            reader.at = start;
            if matches!(shape.syntax.layout, Layout::Anywhere) {
                // The head of a call that had no room for its name is not text either.
                reader.skip_if_cut_short();
            }
            break;
        }
        reader.space().await;
    }
    reader.summary.calls_started > first
}
