//! Ends reasoning that has used up its tokens, by leaving the model only its closing tag.

use volano_engine::{Constraint, ConstraintError};
use volano_program::TokenId;

use crate::Tokenizer;
use crate::shape::Reasoning;

/// How many tokens of white space may come before reasoning opens.
const MAX_LEAD: usize = 4;

#[derive(Clone)]
pub(crate) struct Budget {
    /// What else the reply is held to.
    pub grammar: Option<Box<dyn Constraint>>,
    open: Vec<TokenId>,
    close: TokenId,
    /// The tokens that reasoning may still take.
    left: usize,
    stage: Stage,
}

#[derive(Clone)]
enum Stage {
    /// The reply so far, which may yet turn out to open reasoning.
    Before(Vec<TokenId>),
    Reasoning,
    After,
}

impl Budget {
    /// `None` if no reasoning can come, or if no token marks its end.
    pub fn new(tokens: usize, reasoning: Reasoning, tokenizer: &Tokenizer) -> Option<Self> {
        let (tags, stage) = match reasoning {
            Reasoning::Possible(tags) => (tags, Stage::Before(Vec::new())),
            Reasoning::Begun(tags) => (tags, Stage::Reasoning),
            Reasoning::Over(_) | Reasoning::Never => return None,
        };
        let open = tokenizer.encode(tags.open).ok()?;
        let close = tokenizer.leading_control(tags.close)?;
        Some(Self { grammar: None, open, close, left: tokens, stage })
    }
}

impl Constraint for Budget {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, ConstraintError> {
        let allowed = self.grammar.as_mut().map_or(Ok(None), |grammar| grammar.mask())?;
        let (word, bit) = (self.close as usize / 32, 1 << (self.close % 32));
        // A grammar has the model finish its character first.
        let may_close =
            allowed.as_ref().is_none_or(|mask| mask.get(word).is_some_and(|bits| bits & bit != 0));
        if matches!(self.stage, Stage::Reasoning) && self.left == 0 && may_close {
            return Ok(Some([vec![0; word], vec![bit]].concat()));
        }
        Ok(allowed)
    }

    fn accept(&mut self, token: TokenId) -> Result<(), ConstraintError> {
        match &mut self.stage {
            Stage::Before(reply) => {
                reply.push(token);
                if reply.ends_with(&self.open) {
                    self.stage = Stage::Reasoning;
                } else if reply.len() >= self.open.len() + MAX_LEAD {
                    self.stage = Stage::After;
                }
            }
            Stage::Reasoning if token == self.close => self.stage = Stage::After,
            Stage::Reasoning => self.left = self.left.saturating_sub(1),
            Stage::After => {}
        }
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.accept(token))
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}
