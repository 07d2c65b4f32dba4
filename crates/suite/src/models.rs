//! The whole token loop on models that are not plain, each held to its own decoding bit for bit.

use volano_program::{Device, MAX_DRAFTS};

use crate::{
    Decoder,
    faults::{check_faults, check_refusals},
    report::{Checked, Report},
    rig::{CAPACITY, Rig},
    same_answer::check_schedules,
    state::{check_copies, check_pages_behind_the_window},
    token_loop::{check_drafts, check_queueing, check_replay},
};

/// A token's experts, and the bits that they give, do not depend on the tokens beside it.
pub fn sparse_model(device: &dyn Device) {
    check_model(device, Decoder::sparse(), |_, _| Ok(()));
}

/// Recurrent state follows accepted tokens alone, and can be copied.
pub fn hybrid_model(device: &dyn Device) {
    check_model(device, Decoder::hybrid(), check_copies);
}

/// So does the state of n-grams and infusions, and an indexer's choice is the token's alone.
pub fn indexed_model(device: &dyn Device) {
    check_model(device, Decoder::indexed(), check_copies);
}

/// A layer with a window needs no page behind it.
pub fn windowed_model(device: &dyn Device) {
    check_model(device, Decoder::windowed(), check_pages_behind_the_window);
}

fn check_model(
    device: &dyn Device,
    decoder: Decoder,
    particular: impl FnOnce(&mut Rig, &mut Report) -> Checked,
) {
    Report::run(device.name(), |report| {
        let rig = &mut Rig::load(device, &decoder.program(), CAPACITY)?;
        report.case("schedules", |report| check_schedules(device, rig, report));
        report.case("replay", |report| check_replay(rig, report, [12, 150, 12, 20]));
        report.case("drafts", |report| check_drafts(rig, report, MAX_DRAFTS));
        report.case("state", |report| particular(rig, report));
        // These come last because a failure in them may leave steps in the queue.
        report.case("run-ahead", |report| check_queueing(rig, report));
        report.case("faults", |report| check_faults(rig, report));
        report.case("refusals", |report| check_refusals(rig, report));
        Ok(())
    });
}
