//! The engine, on seeded models and on a fake device.

mod constraints;
mod fake;
mod handle;
mod images;
mod plan;
mod prefix_cache;
mod rig;
mod same_answer;
mod scheduling;
mod simulation;
mod speculation;
mod watched;
