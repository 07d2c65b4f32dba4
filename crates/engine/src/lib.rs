//! Volano's scheduler: token requests in, token events out. It knows no device and no text.
//!
//! A [`Plan`] fits a program into a device's memory. A [`Scheduler`] packs [`Request`]s into steps
//! for the loaded program, and an [`Engine`] runs one on a thread of its own.

mod engine;
mod job;
mod plan;
mod pool;
mod request;
mod running;
mod scheduler;
mod stream;

pub use engine::Engine;
pub use plan::{Limits, Plan, PlanError};
pub use request::{Request, RequestError};
pub use scheduler::{Load, Scheduler};
pub use stream::{EngineError, Event, Finish, FinishReason, Stream};
