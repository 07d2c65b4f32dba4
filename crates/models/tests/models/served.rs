//! qwen4_exp as the engine runs it, with its prefix cache and the drafts of its head, against
//! transformers. Its n-grams, convolution and indexer all keep state that those two could spoil.

use std::{iter::from_fn, time::Duration};

use volano_engine::{Constraint, ConstraintError, Event, Request, Scheduler};
use volano_program::reference::Reference;
use volano_program::{Capacity, Device, Drafter, Sampling, Sequence, TokenId};
use volano_suite::Decoder;

use crate::fixture::open;
use crate::transformers::{Expected, Limit};

/// Allows only the next token of a text.
#[derive(Clone)]
struct Dictation(std::vec::IntoIter<TokenId>);

impl Constraint for Dictation {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, ConstraintError> {
        Ok(self.0.as_slice().first().map(|&token| crate::heads::only(token)))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), ConstraintError> {
        assert_eq!(self.0.next(), Some(token));
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

/// The text is one in which each number of the head's drafts is right in turn.
pub fn check(device: &dyn Device, limit: Limit) {
    let (model, expected) = (open("qwen4_exp"), Expected::read("qwen4_exp/cases/drafted"));
    let program =
        model.program.with_drafter(Drafter::Head(model.draft_head.unwrap().unwrap().into()));
    let capacity = Capacity {
        slots: 2,
        pages: 8,
        window_pages: 0,
        snapshots: 4,
        context: 128,
        ..Reference.preferred_capacity()
    };
    let backend = device.load(&program, &capacity, &|_| {}).unwrap();
    // This head costs half as much as its model, so the scheduler is told of a cheaper one.
    let cheap = Decoder { layers: 0, vocabulary: 1, ..Decoder::default() }.program();
    let mut scheduler =
        Scheduler::new(backend, &program.with_drafter(Drafter::Model(cheap.into())), &capacity);

    let mut errors = Vec::new();
    for (length, cached) in [(70, 0), (80, 64), (10, 0)] {
        let (prompt, reply) = expected.tokens.split_at(length);
        let request = Request {
            prompt: prompt.to_vec(),
            sampling: Sampling { temperature: 0.0, ..Sampling::default() },
            max_tokens: Some(reply.len()),
            alternatives: Sequence::MAX_ALTERNATIVES,
            constraint: Some(Box::new(Dictation(Vec::from(reply).into_iter()))),
            ..Request::default()
        };
        let mut stream = scheduler.submit(request).unwrap();
        scheduler.run_to(usize::MAX);
        let mut position = length - 1;
        for event in from_fn(|| stream.next_within(Duration::ZERO)) {
            match event.unwrap() {
                Event::Started { cached_tokens } => assert_eq!(cached_tokens, cached),
                Event::Token(token) => {
                    for (id, wanted) in expected.likeliest(position) {
                        let found = token.alternatives.iter().find(|(other, _)| *other == id);
                        errors.extend(found.map(|(_, logprob)| (logprob - wanted).abs()));
                    }
                    position += 1;
                }
                _ => {}
            }
        }
        let drafts = stream.drafts();
        assert_eq!(position, expected.positions());
        assert!(0 < drafts.accepted && drafts.accepted < drafts.checked, "{drafts:?}");
    }
    let (error, limit) = (errors.iter().sum::<f32>() / errors.len() as f32, expected.limit(limit));
    println!("{}, served qwen4_exp errs by {error:.2e}", device.name());
    assert!(error <= limit, "it errs by {error:.2e}; the limit is {limit:.2e}");
}
