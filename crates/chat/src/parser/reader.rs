//! Reads a reply that is still being written, and reports what it finds.
//!
//! Looking at a symbol that has not come yet suspends the reader. So a format is parsed by
//! straight-line code that cannot tell how the reply was cut into tokens.

use std::future::poll_fn;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::task::Poll;

use volano_program::TokenId;

use crate::{Event, Tokenizer, Tool};

/// The unit of a reply. Text that spells a control token is not that token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Symbol {
    Char(char),
    Control(TokenId),
}

pub(super) enum Input {
    /// What one token adds.
    Token(Vec<Symbol>),
    End {
        cut_short: bool,
    },
}

/// What a reply held, besides its events.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub reasoning_tokens: usize,
    pub calls_started: usize,
    pub calls_ended: usize,
}

/// A reading that may be taken back.
struct Trial {
    /// The reply seems to end at this control token.
    fence: &'static str,
    events: Vec<Event>,
    start: usize,
    summary: Summary,
}

pub(crate) struct Reader {
    /// The index of the next symbol. Setting it back reads symbols again.
    pub at: usize,
    /// What the reply may call.
    pub tools: Vec<Tool>,
    pub summary: Summary,
    tokenizer: Arc<Tokenizer>,
    input: Receiver<Input>,
    output: Sender<Event>,
    symbols: Vec<Symbol>,
    /// How many symbols there were after each token.
    token_ends: Vec<usize>,
    /// Known once the reply is over.
    cut_short: Option<bool>,
    trial: Option<Trial>,
}

impl Reader {
    pub(super) fn new(
        tokenizer: Arc<Tokenizer>,
        tools: Vec<Tool>,
        input: Receiver<Input>,
        output: Sender<Event>,
    ) -> Self {
        Self {
            at: 0,
            tools,
            summary: Summary::default(),
            tokenizer,
            input,
            output,
            symbols: Vec::new(),
            token_ends: Vec::new(),
            cut_short: None,
            trial: None,
        }
    }

    /// The symbol at `index`, or `None` if the reply ends before it.
    async fn symbol(&mut self, index: usize) -> Option<Symbol> {
        while index >= self.symbols.len() && self.cut_short.is_none() {
            let input = &mut self.input;
            match poll_fn(move |_| input.try_recv().map_or(Poll::Pending, Poll::Ready)).await {
                Input::Token(symbols) => {
                    self.symbols.extend(symbols);
                    self.token_ends.push(self.symbols.len());
                }
                Input::End { cut_short } => self.cut_short = Some(cut_short),
            }
        }
        let symbol = *self.symbols.get(index)?;
        match (symbol, &self.trial) {
            (Symbol::Control(id), Some(trial)) if self.spelling(id) == trial.fence => None,
            _ => Some(symbol),
        }
    }

    pub async fn peek(&mut self) -> Option<Symbol> {
        self.symbol(self.at).await
    }

    /// Reads one symbol, as it is spelt.
    pub async fn next(&mut self) -> Option<String> {
        self.peek().await?;
        self.at += 1;
        Some(self.since(self.at - 1))
    }

    /// Reads one symbol, as prose shows it: a special token is empty.
    pub async fn next_shown(&mut self) -> Option<String> {
        match self.peek().await? {
            Symbol::Control(id) if self.tokenizer.is_special(id) => {
                self.at += 1;
                Some(String::new())
            }
            _ => self.next().await,
        }
    }

    /// Reads `marker` if it comes next. Control tokens in it match only as tokens.
    pub async fn eat(&mut self, marker: &str) -> bool {
        let (mut rest, mut index) = (marker, self.at);
        while !rest.is_empty() {
            let after = match self.symbol(index).await {
                Some(Symbol::Control(id)) => rest.strip_prefix(self.spelling(id)),
                Some(Symbol::Char(c)) => rest
                    .strip_prefix(c)
                    .filter(|_| self.tokenizer.controls().at_start(rest).is_none()),
                None => None,
            };
            let Some(after) = after else { return false };
            (rest, index) = (after, index + 1);
        }
        self.at = index;
        true
    }

    /// Whether one of `markers` comes next.
    pub async fn sees(&mut self, markers: &[&str]) -> bool {
        let start = self.at;
        for marker in markers {
            if self.eat(marker).await {
                self.at = start;
                return true;
            }
        }
        false
    }

    /// Reads white space and then `marker`, if that is what comes next.
    pub async fn eat_spaced(&mut self, marker: &str) -> bool {
        let start = self.at;
        self.space().await;
        let found = self.eat(marker).await;
        if !found {
            self.at = start;
        }
        found
    }

    /// Like [`Self::eat_spaced`], for a marker that has to be there.
    pub async fn expect(&mut self, marker: &str) -> Option<()> {
        self.eat_spaced(marker).await.then_some(())
    }

    /// Reads characters for as long as they pass `test`.
    pub async fn take_while(&mut self, test: impl Fn(char) -> bool) -> String {
        let start = self.at;
        while matches!(self.peek().await, Some(Symbol::Char(c)) if test(c)) {
            self.at += 1;
        }
        self.since(start)
    }

    pub async fn space(&mut self) -> String {
        self.take_while(char::is_whitespace).await
    }

    /// Reads the name of a tool, in a format that does not quote it.
    pub async fn name(&mut self) -> Option<String> {
        let name = self.take_while(Tool::is_name_character).await;
        (!name.is_empty()).then_some(name)
    }

    /// The spelling of all that was read from `start` on.
    pub fn since(&self, start: usize) -> String {
        let mut text = String::new();
        for &symbol in &self.symbols[start..self.at] {
            match symbol {
                Symbol::Char(c) => text.push(c),
                Symbol::Control(id) => text.push_str(self.spelling(id)),
            }
        }
        text
    }

    fn spelling(&self, id: TokenId) -> &str {
        self.tokenizer.control(id).unwrap_or_default()
    }

    /// Whether the model ended its turn just here.
    pub async fn at_end_of_turn(&mut self) -> bool {
        self.peek().await.is_none()
            && self.at == self.symbols.len()
            && self.cut_short == Some(false)
    }

    /// Skips what is left of the reply, if a limit is known to have cut it short.
    pub fn skip_if_cut_short(&mut self) {
        if self.cut_short == Some(true) {
            self.at = self.symbols.len();
        }
    }

    /// Counts the tokens of these symbols as reasoning.
    pub fn count_reasoning(&mut self, Range { start, end }: Range<usize>) {
        let tokens_before = |at| self.token_ends.partition_point(|&token_end| token_end < at);
        if end > start {
            self.summary.reasoning_tokens += tokens_before(end) + 1 - tokens_before(start + 1);
        }
    }

    /// Holds back events until [`Self::end_trial`].
    pub fn begin_trial(&mut self, fence: &'static str) {
        let (start, summary) = (self.at, self.summary);
        self.trial = Some(Trial { fence, events: Vec::new(), start, summary });
    }

    /// Lets the trial's events out, or goes back to where it began.
    pub fn end_trial(&mut self, keep: bool) {
        match self.trial.take() {
            Some(trial) if keep => trial.events.into_iter().for_each(|event| self.emit(event)),
            Some(trial) => (self.at, self.summary) = (trial.start, trial.summary),
            None => {}
        }
    }

    pub fn emit(&mut self, event: Event) {
        match &mut self.trial {
            Some(trial) => trial.events.push(event),
            // The parser owns both this reader and the other end.
            None => drop(self.output.send(event)),
        }
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    pub fn start_call(&mut self, name: String) {
        let id = std::iter::repeat_with(fastrand::alphanumeric).take(9).collect();
        self.emit(Event::CallStart { index: self.summary.calls_started, id, name });
        self.summary.calls_started += 1;
    }

    /// Adds JSON to the arguments of the call that is open.
    pub fn arguments(&mut self, json: impl Into<String>) {
        self.emit(Event::CallArguments {
            index: self.summary.calls_started - 1,
            json: json.into(),
        });
    }

    pub fn end_call(&mut self) {
        self.emit(Event::CallEnd { index: self.summary.calls_started - 1 });
        self.summary.calls_ended += 1;
    }
}
