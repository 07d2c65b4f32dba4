//! Compiles grammars for one vocabulary, into constraints that the engine can apply.

use std::{panic::resume_unwind, sync::Arc, thread};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use volano_engine::{Constraint, ConstraintError};
use volano_program::TokenId;

use super::recursion::is_endless;
use super::size::TOO_LARGE;
use crate::Tokenizer;

const STACK_BYTES: usize = 2 << 20;
const STACK_BYTES_PER_PART: usize = 16 << 10;

pub(crate) struct Compiler {
    factory: ParserFactory,
}

impl Compiler {
    /// Builds the trie of the model's `vocabulary` tokens. `end_tokens` must be among them.
    pub fn new(
        tokenizer: &Tokenizer,
        vocabulary: usize,
        end_tokens: &[TokenId],
    ) -> Result<Self, String> {
        let &end = end_tokens.first().ok_or("the model has no token that ends a reply")?;
        let word = |id| {
            let mut bytes = tokenizer.bytes(id);
            if tokenizer.control(id).is_some() || end_tokens.contains(&id) {
                bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            } else if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                // No text holds this byte, so the token is never allowed.
                bytes.clear();
            }
            bytes
        };
        let words: Vec<_> = (0..vocabulary as TokenId).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &words);
        // This environment forces no tokens: the model chooses how to spell what the grammar fixes.
        let environment: TokEnv =
            Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(end_tokens)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(cause)?;
        // Verbose errors would quote the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory })
    }

    /// llguidance recurses along a chain of references, however long, and a stack that overflows
    /// ends the process. So it gets one that has room for all of the grammar's parts in one chain.
    pub fn compile(
        &self,
        grammar: TopLevelGrammar,
        parts: usize,
    ) -> Result<Box<dyn Constraint>, String> {
        if grammar.grammars.iter().filter_map(|part| part.json_schema.as_ref()).any(is_endless) {
            return Err("no value fits it, because it always has to contain itself".to_owned());
        }
        let builder = thread::Builder::new().stack_size(STACK_BYTES + parts * STACK_BYTES_PER_PART);
        thread::scope(|scope| {
            let thread = builder.spawn_scoped(scope, || self.build(grammar)).map_err(cause)?;
            thread.join().unwrap_or_else(|panic| resume_unwind(panic))
        })
    }

    fn build(&self, grammar: TopLevelGrammar) -> Result<Box<dyn Constraint>, String> {
        let mut matcher = Matcher::new(Ok(self.factory.create_parser(grammar).map_err(cause)?));
        // Some faults only show in the first mask, which is also the slowest.
        matcher.compute_mask_or_eos().map_err(cause)?;
        Ok(Box::new(Grammar(matcher)))
    }
}

struct Grammar(Matcher);

impl Constraint for Grammar {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, ConstraintError> {
        let mask = self.0.compute_mask_or_eos().map_err(|error| ConstraintError(cause(error)))?;
        Ok(Some(mask.as_slice().to_vec()))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), ConstraintError> {
        // A finished matcher takes no token, not even the end token that its mask allows.
        if self.0.is_stopped() && !self.0.is_error() {
            return Ok(());
        }
        self.0.consume_token(token).map_err(|error| ConstraintError(cause(error)))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self(self.0.deep_clone()))
    }
}

fn cause(error: impl std::fmt::Display) -> String {
    let message = error.to_string();
    // llguidance numbers symbols in 16 bits, and reports more as a failed assertion.
    if message.contains("grammar.symbols.len()") {
        return TOO_LARGE.to_owned();
    }
    let message = message.split("<backtrace>").next().unwrap_or_default();
    message.trim_end_matches("<non-verbose/>").trim_end().to_owned()
}
