//! Thousands of random schedules on the fake device. The rig checks on every step that no slot or
//! page is reused early, and at the end that none leaks.

use fastrand::Rng;
use volano_engine::{EngineError, Request};
use volano_program::{Capacity, Drafter, MAX_DRAFTS, PAGE_TOKENS, Program};

use crate::constraints::Grammar;
use crate::fake::Fake;
use crate::rig::{Answer, ROOMY, Rig, model, request, tokens};

const SCHEDULES: u64 = 400;
const CONTEXT: usize = 8 * PAGE_TOKENS;

/// A length that is often at a page's edge.
fn length(rng: &mut Rng, most: usize) -> usize {
    let edge = (rng.usize(..=most / PAGE_TOKENS) * PAGE_TOKENS + rng.usize(..3)).saturating_sub(1);
    if rng.bool() { edge.min(most) } else { rng.usize(..=most) }
}

/// Requests that repeat, continue and part from each other, each with its solo answer.
fn cases(program: &Program, kinds_agree: bool, rng: &mut Rng) -> Vec<(Request, Answer)> {
    let mut cases: Vec<(Request, Answer)> = Vec::new();
    for seed in 0..24 {
        let mut prompt = Vec::new();
        if seed > 2 {
            let (earlier, answer) = &cases[rng.usize(..cases.len())];
            prompt = [earlier.prompt.clone(), answer.ids()].concat();
            prompt.truncate(
                [earlier.prompt.len(), prompt.len(), length(rng, CONTEXT)][rng.usize(..3)],
            );
        }
        let end = if rng.u8(..4) == 0 { prompt.len() } else { length(rng, CONTEXT - 100) };
        prompt.extend(tokens(rng.u64(..), end.max(1).saturating_sub(prompt.len())));
        let mut request = Request {
            boundaries: (0..rng.usize(..5)).map(|_| length(rng, prompt.len())).collect(),
            fork: rng.bool().then(|| length(rng, prompt.len())),
            prompt_logprobs: rng.u8(..8) == 0,
            end_tokens: (0..rng.u32(..2)).collect(),
            constraint: (seed % 4 == 0).then(|| Grammar::boxed(rng.usize(..100))),
            prompt,
            ..request(seed, 0, length(rng, 200))
        };
        request.sampling.temperature = (seed % 3 / 2) as f32;
        let solo = Capacity { slots: 1, context: CONTEXT, queued_steps: 1, ..ROOMY };
        let answer = Rig::fake(program, solo, kinds_agree).answer(&request);
        cases.push((request, answer));
    }
    cases
}

fn capacity(program: &Program, rng: &mut Rng) -> Capacity {
    let slots = rng.usize(1..7);
    let pages = CONTEXT / PAGE_TOKENS;
    let least_window = program.window().map_or(0, |window| (window - 1).div_ceil(PAGE_TOKENS) + 1);
    let mut slack = || [rng.usize(..3), rng.usize(..12), rng.usize(..60)][rng.usize(..3)];
    Capacity {
        slots,
        pages: pages + slack(),
        window_pages: least_window.min(pages) + slack(),
        snapshots: slack(),
        context: CONTEXT,
        prompt_tokens: rng.usize(program.prompt_alignment().max(16)..400),
        outputs: rng.usize(program.prompt_alignment().max(slots)..100),
        queued_steps: rng.usize(1..5),
        experts: None,
    }
}

/// How often each thing that the schedules are meant to cause has happened.
#[derive(Debug, Default)]
struct Seen {
    finished: usize,
    preempted: usize,
    cached: usize,
    faults: usize,
    grammar_failures: usize,
    device_failures: usize,
    /// By the drafts that a row had accepted.
    accepted: [usize; MAX_DRAFTS + 1],
}

fn run(
    program: &Program,
    kinds_agree: bool,
    cases: &[(Request, Answer)],
    seed: u64,
    seen: &mut Seen,
) {
    let rng = &mut Rng::with_seed(seed);
    let capacity = capacity(program, rng);
    let drafted = program.clone().with_drafter(Drafter::Lookup);
    let program = if rng.bool() { &drafted } else { program };
    let mut fake = Fake::new(program, capacity, kinds_agree);
    fake.faults = (rng.u8(..3) == 0).then(|| (rng.fork(), 0.02));
    let mut rig = Rig::over(Box::new(fake), program, capacity);
    rig.log().failure_at = (rng.u8(..20) == 0).then(|| rng.usize(..200));

    let (mut streams, mut ended) = (Vec::new(), Vec::new());
    for _ in 0..10 {
        let case = &cases[rng.usize(..cases.len())];
        for _ in 0..[1, 1, 1, 3][rng.usize(..4)] {
            streams.push((case, rig.submit(case.0.clone())));
        }
        rig.ticks([rng.usize(..4), rng.usize(..60)][rng.usize(..2)]);
        if rng.u8(..3) == 0 {
            let recent = streams.len().saturating_sub(3)..streams.len();
            let (case, mut stream) = streams.remove(rng.usize(recent));
            ended.push((case, Answer::so_far(&mut stream)));
        }
    }
    rig.scheduler.run_to(usize::MAX);
    let has_failed = {
        let log = rig.log();
        log.accepted.iter().for_each(|&drafts| seen.accepted[drafts] += 1);
        log.failure_at.is_some_and(|step| step < log.submitted_when_read.len())
    };
    if !has_failed {
        rig.drain();
    }
    for (case, mut stream) in streams {
        let answer = Answer::so_far(&mut stream);
        assert!(answer.end.is_some(), "schedule {seed} leaves a request waiting");
        ended.push((case, answer));
    }

    for ((_, solo), answer) in ended {
        let is_start =
            solo.scores.starts_with(&answer.scores) && solo.tokens.starts_with(&answer.tokens);
        assert!(is_start, "schedule {seed} changes an answer");
        let is_whole = (&answer.scores, &answer.tokens) == (&solo.scores, &solo.tokens);
        match answer.end {
            Some(Ok(finish)) => {
                assert!(is_whole && finish.reason == solo.finish().reason, "schedule {seed}");
                assert_eq!(Some(finish.cached_tokens), answer.cached);
                seen.finished += 1;
                seen.preempted += usize::from(finish.preemptions > 0);
                seen.cached += usize::from(finish.cached_tokens > 0);
            }
            Some(Err(EngineError::Constraint(_))) => {
                assert!(is_whole && matches!(solo.end, Some(Err(_))), "schedule {seed}");
                seen.grammar_failures += 1;
            }
            Some(Err(EngineError::Fault(_))) => seen.faults += 1,
            Some(Err(error)) => {
                assert!(has_failed, "schedule {seed}: {error}");
                seen.device_failures += 1;
            }
            None => {}
        }
    }
}

fn simulate(windows: &[Option<usize>], is_recurrent: bool) {
    let mut seen = Seen::default();
    let variants = windows.iter().flat_map(|&window| [(window, false), (window, true)]);
    for (variant, (window, kinds_agree)) in (0..).zip(variants) {
        let program = model(window, is_recurrent);
        let cases = cases(&program, kinds_agree, &mut Rng::with_seed(variant));
        for seed in variant * SCHEDULES..(variant + 1) * SCHEDULES {
            run(&program, kinds_agree, &cases, seed, &mut seen);
        }
    }
    let Seen { finished, preempted, cached, faults, grammar_failures, device_failures, accepted } =
        seen;
    let counts = [finished, preempted, cached, faults, grammar_failures, device_failures];
    assert!(counts.iter().chain(&accepted).all(|&count| count >= 20), "{seen:?}");
}

#[test]
fn dense_models() {
    simulate(&[None], false);
}

#[test]
fn windowed_models() {
    simulate(&[Some(10), Some(129), Some(1000)], false);
}

#[test]
fn recurrent_models() {
    simulate(&[None, Some(66)], true);
}
