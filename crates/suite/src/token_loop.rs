//! What a slot does between steps. Each test holds a device to its own plain decoding, bit for bit.

use volano_program::{Ban, Device, Kind, Outcome, Output, PAGE_TOKENS, Row, Token, TokenId};

use crate::{
    report::{Checked, Report, same},
    request::{Request, with_decoders},
    rig::{Rig, Seat, given},
    seeded::Seeded,
};

/// A prompt whose reply soon crosses into a second page.
const PROMPT: usize = PAGE_TOKENS - 2;

/// Giving a reply's tokens, to score or to resume it, has the same effect as feeding them had.
pub fn replay(device: &dyn Device) {
    with_decoders(device, |rig, report| check_replay(rig, report, [20; 4]));
}

pub(crate) fn check_replay(rig: &mut Rig, report: &mut Report, budgets: [u32; 4]) -> Checked {
    for (seed, budget) in (0..).zip(budgets) {
        let request = Request::new(seed, PROMPT, budget, rig.vocabulary);
        let plain = request.answer(rig)?;
        report.case(format!("seed {seed}, scored"), |_| {
            let (seat, ids) = (request.admit(rig)?, ids(&plain));
            let score = Output::Score(ids[1..].to_vec());
            let scored = replayed(rig, &seat, &request, &ids[..ids.len() - 1], score)?;
            same("the reply", &scored, &plain[1..])
        });
        if rig.backend.kinds_agree() {
            report.case(format!("seed {seed}, as a prompt"), |_| {
                let (seat, ids) = (request.admit(rig)?, ids(&plain));
                let all = [&request.sequence.prompt[..], &ids].concat();
                let score = Output::Score(all[1..].to_vec());
                let row = seat.row(given(Kind::Prompt, 0, &all[..all.len() - 1], score));
                same("the reply", &rig.step(vec![row], &[])?.remove(0)?[PROMPT - 1..], &plain)
            });
        }
        for kept in [1, 2, budget as usize - 9] {
            report.case(format!("seed {seed}, resumed after {kept}"), |_| {
                let resumed = request.resumed(&plain[..kept]);
                let seat = resumed.admit(rig)?;
                let mut rest =
                    replayed(rig, &seat, &resumed, &resumed.sequence.reply, Output::Sample)?;
                for _ in 0..resumed.sequence.budget {
                    rest.extend(rig.step(vec![seat.fed(&[])], &[])?.remove(0)?);
                }
                same("the rest", &rest, &plain[kept..])
            });
        }
    }
    Ok(())
}

fn replayed(
    rig: &mut Rig,
    seat: &Seat,
    request: &Request,
    reply: &[TokenId],
    output: Output,
) -> Checked<Vec<Token>> {
    let prompt = &request.sequence.prompt;
    let silent = rig.step(vec![seat.row(given(Kind::Prompt, 0, prompt, Output::Nothing))], &[])?;
    same("the prompt's outcomes", &silent, &[Ok(vec![])])?;
    let row = seat.row(given(Kind::Generated, prompt.len(), reply, output));
    Ok(rig.step(vec![row], &[])?.remove(0)?)
}

/// Steps and admissions queue up in order, and those behind a sequence's end leave it alone.
pub fn steps_queued_ahead(device: &dyn Device) {
    with_decoders(device, check_queueing);
}

pub(crate) fn check_queueing(rig: &mut Rig, report: &mut Report) -> Checked {
    for depth in 1..=rig.capacity.queued_steps {
        report.case(format!("{depth} queued"), |_| run_ahead(rig, depth));
    }
    report.case("an admission between queued steps", |_| admit_in_order(rig));
    report.case("rows of a done slot", |_| done_rows_write_nothing(rig));
    Ok(())
}

fn run_ahead(rig: &mut Rig, depth: usize) -> Checked {
    const STEPS: usize = 14;
    let shapes = [(0, PROMPT, 12), (1, 3, 1), (2, 20, 5), (3, PROMPT, 12), (5, 9, 12)];
    let mut requests =
        shapes.map(|(seed, prompt, budget)| Request::new(seed, prompt, budget, rig.vocabulary));
    let mut plain = requests.iter().map(|r| r.answer(rig)).collect::<Checked<Vec<_>>>()?;
    end_at(&mut requests[4], &mut plain[4], 4);

    rig.vacate();
    let seats = requests.iter().map(|r| r.admit(rig)).collect::<Checked<Vec<_>>>()?;
    for step in 0..STEPS + depth - 1 {
        let row = |(seat, request): (&Seat, &Request)| match step {
            0 => seat.prefill(&request.sequence.prompt),
            _ => seat.fed(&[]),
        };
        if step < STEPS {
            rig.submit(seats.iter().zip(&requests).map(row).collect(), &[])?;
        }
        if let Some(oldest) = (step + 1).checked_sub(depth) {
            let expected: Vec<_> = plain.iter().map(|reply| outcome(reply, oldest, 1)).collect();
            same(&format!("step {oldest}"), &rig.backend.receive()?, &expected)?;
        }
    }
    Ok(())
}

fn admit_in_order(rig: &mut Rig) -> Checked {
    let requests = [3, 2].map(|seed| Request::new(seed, 10, 2, rig.vocabulary));
    let plain = [requests[0].answer(rig)?, requests[1].answer(rig)?].concat();
    let seat = requests[0].admit(rig)?;
    for Request { sequence, .. } in &requests {
        rig.backend.admit(seat.slot, sequence)?;
        rig.submit(vec![seat.prefill(&sequence.prompt)], &[])?;
        rig.submit(vec![seat.fed(&[])], &[])?;
    }
    let got = plain.iter().map(|_| rig.backend.receive()).collect::<Result<Vec<_>, _>>()?;
    let expected: Vec<_> = plain.into_iter().map(|token| vec![Ok(vec![token])]).collect();
    same("the steps", &got, &expected)
}

/// Points a done slot's rows at a live sequence's pages, where any write would change its reply.
fn done_rows_write_nothing(rig: &mut Rig) -> Checked {
    let [live, short] = [(1, 30, 2), (2, 10, 1)]
        .map(|(seed, prompt, budget)| Request::new(seed, prompt, budget, rig.vocabulary));
    let plain = live.answer(rig)?;
    let (seat, done) = (live.admit(rig)?, short.admit(rig)?);
    rig.step(vec![seat.prefill(&live.sequence.prompt), done.prefill(&short.sequence.prompt)], &[])?;
    let done = Seat { slot: done.slot, ..seat.clone() };
    for row in [done.fed(&[]), done.fed(&[1, 2]), done.prefill(&short.sequence.prompt)] {
        same("the done row", &rig.step(vec![row], &[])?, &[Ok(vec![])])?;
    }
    same("the live row", &rig.step(vec![seat.fed(&[])], &[])?, &[outcome(&plain, 1, 1)])
}

/// However many drafts are right, the reply is that of plain decoding.
pub fn drafts(device: &dyn Device) {
    with_decoders(device, |rig, report| check_drafts(rig, report, 4));
}

pub(crate) fn check_drafts(rig: &mut Rig, report: &mut Report, count: usize) -> Checked {
    let (vocabulary, budget) = (rig.vocabulary, 2 * count as u32 + 10);
    let request = |seed| Request::new(seed, PROMPT, budget, vocabulary);
    for (seed, name) in (0..).zip(["greedy", "sampled", "cut off", "penalized"]) {
        report.case(name, |_| {
            let plain = request(seed).answer(rig)?;
            speculate(rig, count, &request(seed), &plain, &plain)
        });
    }
    report.case("masked", |_| {
        let mut seeded = Seeded::new(0);
        let grammar = (0..budget).map(|_| seeded.mask(vocabulary)).collect();
        let masked = Request { grammar, ..request(3) };
        let plain = masked.answer(rig)?;
        speculate(rig, count, &masked, &plain, &plain)
    });
    report.case("a ban that a draft starts", |_| {
        let mut banning = request(1);
        let free = ids(&banning.answer(rig)?);
        banning.sequence.bans = vec![Ban { token: free[3], after: Some(free[2]) }];
        let plain = banning.answer(rig)?;
        speculate(rig, count, &banning, &plain, &plain)
    });
    report.case("an end token among them", |_| {
        let mut ending = request(1);
        let unended = ending.answer(rig)?;
        let mut plain = unended.clone();
        end_at(&mut ending, &mut plain, 7);
        speculate(rig, count, &ending, &unended, &plain)
    });
    Ok(())
}

/// Runs one row for each number of right drafts out of `count`, which it takes from `guesses`.
fn speculate(
    rig: &mut Rig,
    count: usize,
    request: &Request,
    guesses: &[Token],
    plain: &[Token],
) -> Checked {
    rig.vacate();
    let mut seats = (0..=count).map(|_| request.admit(rig)).collect::<Checked<Vec<_>>>()?;
    for seats in seats.chunks(rig.capacity.prompt_tokens / PROMPT) {
        let masks: Vec<_> = (0..seats.len()).flat_map(|row| request.masks(row, 0, 0)).collect();
        let rows = seats.iter().map(|seat| seat.prefill(&request.sequence.prompt)).collect();
        same("the prompts", &rig.step(rows, &masks)?, &vec![outcome(plain, 0, 1); seats.len()])?;
    }

    for step in 0..plain.len() {
        let (mut rows, mut masks, mut expected) = (Vec::<Row>::new(), Vec::new(), Vec::new());
        for (right, seat) in seats.iter_mut().enumerate() {
            let replied = 1 + step * (right + 1);
            let mut drafts: Vec<_> =
                (replied..replied + count).map(|i| guesses.get(i).map_or(0, |t| t.id)).collect();
            if let Some(wrong) = drafts.get_mut(right) {
                *wrong ^= 1;
            }
            if replied < plain.len() {
                let position = request.sequence.prompt.len() + replied - 1;
                rig.slide(seat, position..position + 1 + count);
            }
            rows.push(seat.fed(&drafts));
            masks.extend(request.masks(right, replied, count));
            expected.push(outcome(plain, replied, right + 1));
        }
        same(&format!("step {step}, by right drafts"), &rig.step(rows, &masks)?, &expected)?;
    }
    Ok(())
}

/// Makes the token at `index` an end token, and cuts the reply after its first appearance.
fn end_at(request: &mut Request, reply: &mut Vec<Token>, index: usize) {
    let end = reply[index].id;
    let unseen = (0..).find(|&id| reply.iter().all(|token| token.id != id));
    request.sequence.end_tokens = unseen.into_iter().chain([end]).collect();
    reply.truncate(1 + reply.iter().take_while(|token| token.id != end).count());
}

/// What a row yields if it samples `count` tokens from `start`, or as many as the reply has left.
pub(crate) fn outcome(reply: &[Token], start: usize, count: usize) -> Outcome {
    Ok(reply.iter().skip(start).take(count).cloned().collect())
}

pub(crate) fn ids(tokens: &[Token]) -> Vec<TokenId> {
    tokens.iter().map(|token| token.id).collect()
}
