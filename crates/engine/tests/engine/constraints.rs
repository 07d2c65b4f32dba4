//! Rows whose tokens a grammar limits.

use std::{thread::sleep, time::Duration};

use volano_engine::{Constraint, ConstraintError, EngineError, Request};
use volano_program::{Capacity, TokenId};

use crate::fake::mix;
use crate::rig::{Answer, ROOMY, Rig, request};
use crate::watched::Call::{Forward, Receive, Sample};

/// Mostly allows one token in 32, and which depends on the whole reply.
#[derive(Clone)]
pub struct Grammar {
    history: u64,
    /// The tokens that it accepts before it fails.
    patience: usize,
}

impl Grammar {
    pub fn boxed(patience: usize) -> Box<dyn Constraint> {
        Box::new(Self { history: 1, patience })
    }
}

impl Constraint for Grammar {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, ConstraintError> {
        Ok((!self.history.is_multiple_of(7)).then(|| vec![1 << (self.history % 32); 8]))
    }

    fn accept(&mut self, token: TokenId) -> Result<(), ConstraintError> {
        let tired = || ConstraintError("it is tired".to_owned());
        self.patience = self.patience.checked_sub(1).ok_or_else(tired)?;
        self.history = mix([self.history, token.into()]);
        Ok(())
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

struct Buggy;

impl Constraint for Buggy {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, ConstraintError> {
        Ok(None)
    }

    fn accept(&mut self, _: TokenId) -> Result<(), ConstraintError> {
        panic!("a planned panic")
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(Self)
    }
}

/// A [`Grammar`] whose first mask takes some seconds, and whose second waits at a gate.
#[derive(Clone)]
struct Slow {
    grammar: Box<dyn Constraint>,
    seconds: u64,
    masks: usize,
    gate: flume::Receiver<()>,
}

impl Slow {
    fn boxed(grammar: Box<dyn Constraint>, seconds: u64, gate: &flume::Receiver<()>) -> Box<Self> {
        Box::new(Self { grammar, seconds, masks: 0, gate: gate.clone() })
    }
}

impl Constraint for Slow {
    fn mask(&mut self) -> Result<Option<Vec<u32>>, ConstraintError> {
        self.masks += 1;
        match self.masks {
            1 => sleep(Duration::from_secs(self.seconds)),
            2 => self.gate.recv_timeout(Duration::from_secs(30)).expect("a step waits for it"),
            _ => {}
        }
        self.grammar.mask()
    }

    fn accept(&mut self, token: TokenId) -> Result<(), ConstraintError> {
        self.grammar.accept(token)
    }

    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

fn constrained(seed: u64, reply: usize, constraint: Box<dyn Constraint>) -> Request {
    Request { constraint: Some(constraint), ..request(seed, 5, reply) }
}

#[test]
fn each_token_obeys_the_mask_that_follows_the_tokens_before_it() {
    let requests: Vec<_> = (0..4).map(|seed| constrained(seed, 30, Grammar::boxed(30))).collect();
    for answer in Rig::tiny(ROOMY).answers(&requests, 3) {
        assert_eq!(answer.finish().generated_tokens, 30);
        let mut grammar = Grammar::boxed(30);
        for id in answer.ids() {
            assert!(grammar.mask().unwrap().is_none_or(|mask| mask[0] == 1 << (id % 32)));
            grammar.accept(id).unwrap();
        }
    }
}

#[test]
fn the_host_waits_for_a_token_only_while_the_next_forward_pass_is_queued() {
    for queued_steps in 2..5 {
        let mut rig = Rig::tiny(Capacity { queued_steps, ..ROOMY });
        rig.answers(&[constrained(0, 9, Grammar::boxed(9)), request(1, 5, 9)], 0);
        let steady = [Forward, Receive, Sample].repeat(8);
        assert_eq!(rig.log().calls, [&[Forward, Sample], &steady[..], &[Receive]].concat());
    }
}

#[test]
fn a_grammar_that_fails_or_panics_fails_its_request_alone() {
    let plain = request(2, 5, 10);
    let requests =
        [constrained(0, 10, Grammar::boxed(3)), constrained(1, 10, Box::new(Buggy)), plain.clone()];
    let answers = Rig::tiny(ROOMY).answers(&requests, 0);
    for (answer, (tokens, cause)) in answers.iter().zip([(4, "it is tired"), (1, "it panicked")]) {
        assert_eq!(answer.tokens.len(), tokens);
        assert!(
            matches!(&answer.end, Some(Err(EngineError::Constraint(error))) if error.0 == cause)
        );
    }
    assert_eq!(answers[2].tokens, Rig::tiny(ROOMY).answer(&plain).tokens);
}

#[test]
fn others_go_on_while_a_slow_grammar_works_out_its_mask() {
    let (opener, gate) = flume::unbounded();
    let slow = Slow::boxed(Grammar::boxed(30), 1, &gate);
    let mut rig = Rig::tiny(ROOMY);
    let mut streams = [constrained(0, 30, slow), request(1, 5, 20), request(2, 5, 200)]
        .map(|request| rig.submit(request));
    rig.ticks(30);
    assert_eq!(Answer::so_far(&mut streams[1]).finish().generated_tokens, 20);
    opener.send(()).unwrap();
    rig.drain();
    let alone = Rig::tiny(ROOMY).answer(&constrained(0, 30, Grammar::boxed(30)));
    assert_eq!(Answer::so_far(&mut streams[0]).tokens, alone.tokens);
}

#[test]
fn a_new_request_does_not_clear_what_a_slow_grammar_owes() {
    let (opener, gate) = flume::unbounded();
    let slow = |seconds| Slow::boxed(Grammar::boxed(30), seconds, &gate);
    let mut rig = Rig::tiny(ROOMY);
    let mut plain = rig.submit(request(1, 5, 30));
    let mut first = rig.submit(constrained(0, 1, slow(1)));
    rig.ticks(5);
    assert_eq!(Answer::so_far(&mut first).finish().generated_tokens, 1);

    // Its first mask is quick, and the next waits at the gate.
    let mut second = rig.submit(constrained(0, 9, slow(0)));
    rig.ticks(40);
    assert_eq!(Answer::so_far(&mut plain).finish().generated_tokens, 30);
    opener.send(()).unwrap();
    rig.drain();
    assert_eq!(Answer::so_far(&mut second).finish().generated_tokens, 9);
}

#[test]
fn slow_grammars_change_no_answer_when_all_are_slow_and_the_cache_is_short() {
    let (opener, gate) = flume::unbounded();
    let requests = |wrap: &dyn Fn(Box<dyn Constraint>) -> Box<dyn Constraint>| {
        // The last of them fails on the way.
        let patience = [150, 150, 100];
        Vec::from_iter(
            (0..3)
                .map(|seed| constrained(seed, 150, wrap(Grammar::boxed(patience[seed as usize])))),
        )
    };
    let expected = Rig::tiny(ROOMY).answers(&requests(&|grammar| grammar), 0);
    let slow = requests(&|grammar| {
        opener.send(()).unwrap();
        Slow::boxed(grammar, 1, &gate)
    });
    let mut rig = Rig::tiny(Capacity { pages: 5, ..ROOMY });
    for (answer, expected) in rig.answers(&slow, 0).iter().zip(expected) {
        assert_eq!(answer.tokens, expected.tokens);
        assert_eq!(answer.end.as_ref().unwrap().is_ok(), expected.end.unwrap().is_ok());
    }
    assert!(rig.scheduler.statistics().preemptions > 0);
}
