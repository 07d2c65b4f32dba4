//! State that changes hands: recurrent state that is copied, and pages that leave a window.

use volano_program::{Fault, Holder, Kind, Output, PAGE_TOKENS, Row, Token};

use crate::{
    report::{Checked, Report, same},
    request::Request,
    rig::{Rig, Seat, embedded, endless, given},
    token_loop::{ids, outcome},
};

const PROMPT: usize = 2 * PAGE_TOKENS + 11;
const BUDGET: u32 = 12;
const DRAFTS: usize = 5;

/// A slot that receives a copy goes on as the copy's first owner does.
pub fn check_copies(rig: &mut Rig, report: &mut Report) -> Checked {
    let request = Request::new(1, PROMPT, BUDGET, rig.vocabulary);
    let (plain, prompt) = (request.answer(rig)?, &request.sequence.prompt);
    let mut case = |name: &str, budget, replied, rows: &dyn Fn(&Seat) -> Vec<Row>| {
        report.case(format!("a copy {name}"), |_| {
            hand_over(rig, &request, &plain, budget, replied, rows)
        });
    };
    let drafts = |right: usize| {
        let mut drafts = ids(&plain[1..=DRAFTS]);
        drafts.iter_mut().skip(right).for_each(|wrong| *wrong ^= 1);
        drafts
    };
    let start = given(Kind::Prompt, 0, &prompt[..PAGE_TOKENS], Output::Nothing);
    case("inside a prompt", BUDGET, 0, &|seat| vec![seat.row(start.clone())]);
    case("after a prompt", BUDGET, 1, &|seat| vec![seat.prefill(prompt)]);
    for right in [0, 2, DRAFTS] {
        case(&format!("after {right} right drafts"), BUDGET, 2 + right, &|seat| {
            vec![seat.prefill(prompt), seat.fed(&drafts(right))]
        });
    }
    case("after rows of a done slot", 2, 2, &|seat| {
        vec![seat.prefill(prompt), seat.fed(&[]), seat.fed(&[]), seat.prefill(&[1, 2])]
    });
    case("after an end among right drafts", 3, 3, &|seat| {
        vec![seat.prefill(prompt), seat.fed(&drafts(DRAFTS)), seat.fed(&[1, 2])]
    });
    Ok(())
}

/// Queues an owner's `rows`, which yield `replied` tokens or stop after a page of the prompt. Then
/// its state goes straight to one heir, and through a snapshot to two more.
fn hand_over(
    rig: &mut Rig,
    request: &Request,
    plain: &[Token],
    budget: u32,
    replied: usize,
    rows: &dyn Fn(&Seat) -> Vec<Row>,
) -> Checked {
    rig.vacate();
    let owner = request.admit(rig)?;
    let mut limited = request.sequence.clone();
    limited.budget = budget;
    rig.backend.admit(owner.slot, &limited)?;
    let rest = request.resumed(&plain[..replied]);
    // Heirs share the owner's pages, since they all write the same bits there.
    let mut heir =
        || Checked::Ok(Seat { slot: rig.admit(&rest.sequence, 0)?.slot, ..owner.clone() });
    let heirs = [heir()?, heir()?, heir()?];
    let snapshot = Holder::Snapshot(rig.capacity.snapshots as u32 - 1);

    let rows = rows(&owner);
    rows.iter().try_for_each(|row| rig.submit(vec![row.clone()], &[]))?;
    rig.backend.copy_state(Holder::Slot(owner.slot), snapshot)?;
    rig.backend.copy_state(Holder::Slot(owner.slot), Holder::Slot(heirs[0].slot))?;
    // Another snapshot, of a slot with other state, must not disturb the first.
    rig.backend.copy_state(Holder::Slot(heirs[1].slot), Holder::Snapshot(0))?;
    rows.iter().try_for_each(|_| rig.backend.receive().map(drop))?;

    let resumption = match replied.checked_sub(1) {
        None => given(
            Kind::Prompt,
            PAGE_TOKENS,
            &request.sequence.prompt[PAGE_TOKENS..],
            Output::Sample,
        ),
        Some(last) => given(Kind::Generated, PROMPT + last, &[plain[last].id], Output::Sample),
    };
    let go_on = |rig: &mut Rig, name: &str, seat: &Seat, first: Row| {
        let mut reply = Vec::new();
        for row in [first, seat.fed(&[]), seat.fed(&[])] {
            reply.extend(rig.step(vec![row], &[])?.remove(0)?);
        }
        same(name, &reply, &plain[replied..][..3])
    };
    if replied < budget as usize {
        let first = if replied == 0 { owner.row(resumption.clone()) } else { owner.fed(&[]) };
        go_on(rig, "the owner's reply", &owner, first)?;
    }
    go_on(rig, "the reply from a slot", &heirs[0], heirs[0].row(resumption.clone()))?;
    heirs[1..].iter().try_for_each(|heir| {
        rig.backend.copy_state(snapshot, Holder::Slot(heir.slot))?;
        go_on(rig, "the reply from a snapshot", heir, heir.row(resumption.clone()))
    })
}

/// Another sequence fills each page with NaN in the very step in which it leaves the window.
pub fn check_pages_behind_the_window(rig: &mut Rig, report: &mut Report) -> Checked {
    let window = rig.program.window().ok_or("the model has no window")?;
    let request =
        Request::new(1, 2 * PAGE_TOKENS + window + 2, PAGE_TOKENS as u32 + 2, rig.vocabulary);
    let (plain, prompt) = (request.answer(rig)?, &request.sequence.prompt);
    let nan = vec![f32::NAN; PAGE_TOKENS * rig.program.embedding_width()];
    let poison = embedded(given(Kind::Prompt, 0, &[0; PAGE_TOKENS], Output::Sample), nan);
    // Each cut is the first position that does not see some page.
    let cuts = [0, PAGE_TOKENS + window - 1, 2 * PAGE_TOKENS + window - 1, prompt.len()];

    report.case("pages behind the window", |_| {
        let (mut seat, mut other) = (request.admit(rig)?, rig.admit(&endless(), PAGE_TOKENS)?);
        let mut step = |rig: &mut Rig, seat: &mut Seat, position: usize, row: Row| {
            let mut rows = vec![row];
            if (position + 1).saturating_sub(window) / PAGE_TOKENS > seat.released {
                other.window_pages = vec![seat.window_pages[seat.released]];
                seat.released += 1;
                rig.backend.admit(other.slot, &endless())?;
                rows.insert(0, other.row(poison.clone()));
            }
            let mut outcomes = rig.step(rows, &[])?;
            let own = outcomes.split_off(outcomes.len() - 1);
            same("the other row", &outcomes, &vec![Err(Fault::NotFinite); outcomes.len()])?;
            Checked::Ok(own)
        };
        for (&start, &end) in cuts.iter().zip(&cuts[1..]) {
            let last = end == prompt.len();
            let output = if last { Output::Sample } else { Output::Nothing };
            let row = seat.row(given(Kind::Prompt, start, &prompt[start..end], output));
            let expected = outcome(&plain, 0, last.into());
            same(
                &format!("the prompt from {start}"),
                &step(rig, &mut seat, start, row)?,
                &[expected],
            )?;
        }
        (1..plain.len()).try_for_each(|replied| {
            let (position, row) = (prompt.len() + replied - 1, seat.fed(&[]));
            same(
                &format!("position {position}"),
                &step(rig, &mut seat, position, row)?,
                &[outcome(&plain, replied, 1)],
            )
        })
    });
    Ok(())
}
