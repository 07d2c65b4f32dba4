//! Drafts that the device makes, held to their definition and to its own plain decoding.

use volano_program::{
    Capacity, Device, Drafter, History, Input, MAX_DRAFTS, PAGE_TOKENS, Row, Step, Token, TokenId,
};

use crate::{
    Decoder,
    report::{Checked, Report, ensure, same},
    request::Request,
    rig::{CAPACITY, Rig, Seat},
    seeded::Seeded,
    token_loop::outcome,
};

/// Drafts are those of [`History::guess`], also where a sequence is longer than its reach.
pub fn looked_up_drafts(device: &dyn Device) {
    Report::run(device.name(), |report| {
        let program = Decoder::default().program().with_drafter(Drafter::Lookup);
        let capacity = Capacity { context: 2 * History::REACH, ..CAPACITY };
        let rig = &mut Rig::load(device, &program, capacity)?;
        for (seed, unread) in (0..).zip([0, 0, 3000, History::REACH - 80, History::REACH + 5]) {
            report.case(format!("seed {seed}"), |_| {
                // With few tokens to choose from, there are matches of every length.
                let mut request = Request::new(seed, PAGE_TOKENS - 2, 60, 3);
                request.sequence.sampling.logit_bias = vec![(0, 30.0), (1, 29.0), (2, 28.0)];
                let read = request.sequence.prompt.clone();
                let plain = request.answer(rig)?;
                // The lookup sees the prompt that the slot is told of, and the model the one given.
                request.sequence.prompt.splice(..0, Seeded::new(seed).tokens(unread, 3));
                let seat = rig.admit(&request.sequence, 3 * PAGE_TOKENS)?;
                let mut history = History::of(&request.sequence);
                let mut seen = 0;
                draft_through(rig, &seat, &read, &plain, |replied, drafts| {
                    replied[seen..].iter().for_each(|token| history.push(token.id));
                    seen = replied.len();
                    let expected: Vec<_> = history.guess().take(drafts.len()).collect();
                    same("the drafts", drafts, &expected)
                })
            });
        }
        Ok(())
    });
}

/// A model that drafts for itself knows what it will sample, also after its drafts were rejected.
pub fn drafts_of_a_model(device: &dyn Device) {
    Report::run(device.name(), |report| {
        for (name, decoder) in [("windowed", Decoder::windowed()), ("hybrid", Decoder::hybrid())] {
            let program = decoder.program().with_drafter(Drafter::Model(decoder.program().into()));
            let rig = &mut Rig::load(device, &program, CAPACITY)?;
            let request = |seed| Request::new(seed, PAGE_TOKENS - 2, 80, decoder.vocabulary);
            report.case(format!("{name}, sampled"), |_| {
                draft_for_itself(rig, &request(1), |token| token.id)
            });
            report.case(format!("{name}, penalized"), |_| {
                // The drafter knows no penalties, and so goes wrong.
                let mut penalized = request(4);
                penalized.sequence.sampling.presence_penalty = 5.0;
                draft_for_itself(rig, &penalized, |token| token.alternatives[0].0)
            });
        }
        Ok(())
    });
}

/// `guess` is the draft that is due where the reply has a token, if those before it are right.
fn draft_for_itself(rig: &mut Rig, request: &Request, guess: fn(&Token) -> TokenId) -> Checked {
    let plain = request.answer(rig)?;
    let seat = request.admit(rig)?;
    draft_through(rig, &seat, &request.sequence.prompt, &plain, |replied, drafts| {
        for (&draft, token) in drafts.iter().zip(&plain[replied.len()..]) {
            same(&format!("a draft after {} tokens", replied.len()), &[draft], &[guess(token)])?;
            if draft != token.id {
                break;
            }
        }
        Ok(())
    })
}

/// Answers with each number of drafts in turn, and shows `check` the reply before each row and the
/// row's drafts.
fn draft_through(
    rig: &mut Rig,
    seat: &Seat,
    prompt: &[TokenId],
    plain: &[Token],
    mut check: impl FnMut(&[Token], &[TokenId]) -> Checked,
) -> Checked {
    same("the prompt", &rig.step(vec![seat.prefill(prompt)], &[])?, &[outcome(plain, 0, 1)])?;
    let (mut replied, mut accepted) = (1, 0);
    for count in (0..=MAX_DRAFTS).rev().cycle() {
        let row = Row { input: Input::Drafted { count }, ..seat.fed(&[]) };
        rig.backend.forward(&Step { rows: vec![row] })?;
        let drafts = rig.backend.drafts(0)?;
        rig.backend.sample(&[])?;
        let got = rig.backend.receive()?;
        ensure(drafts.len() == count, || format!("{drafts:?} are not {count} drafts"))?;
        check(&plain[..replied], &drafts)?;
        let pairs = drafts.iter().zip(&plain[replied..]);
        let right = pairs.take_while(|(draft, token)| **draft == token.id).count();
        same(&format!("after {replied} tokens"), &got, &[outcome(plain, replied, 1 + right)])?;
        (replied, accepted) = (replied + 1 + right, accepted + right);
        if replied >= plain.len() {
            break;
        }
    }
    ensure(accepted > 0, || "no draft was accepted".into())
}
