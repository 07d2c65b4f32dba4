//! The engine, on seeded models.

mod handle;
mod plan;
mod rig;
mod same_answer;
mod scheduling;
