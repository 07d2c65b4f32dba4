//! The tests that every Volano back end must pass.
//!
//! Each is a function of a [`Device`](volano_program::Device). It goes through all of its cases,
//! then panics with a list of those that failed. [`backend_tests!`] makes a `#[test]` of each.

mod decoder;
mod faults;
mod ops;
mod report;
mod request;
mod rig;
mod same_answer;
mod sampler;
mod seeded;
mod token_loop;

pub use decoder::{Decoder, DeltaShape, ExpertShape};
pub use faults::{faults_stay_in_their_row, malformed_input_is_refused};
pub use ops::{attention, awkward_shapes, encodings, fused_projections, whole_model};
pub use same_answer::{same_answer, same_answer_at_published_widths, same_answer_at_scale};
pub use sampler::{draws_follow_the_softmax, sampler};
pub use token_loop::{drafts, replay, steps_queued_ahead};

/// Defines the suite's tests for a device. Attributes before `device` go on each of them.
///
/// `tolerance` bounds the relative error of each token's output from an op: `1e-2`, or `2e-2` where
/// activations are rounded to 8 bits.
///
/// ```
/// volano_suite::backend_tests! {
///     #[ignore = "needs a GPU"]
///     device: volano_program::reference::Reference,
///     tolerance: 1e-2,
/// }
/// ```
#[macro_export]
macro_rules! backend_tests {
    ($(#[$attribute:meta])* device: $device:expr, tolerance: $tolerance:expr $(,)?) => {
        $crate::backend_tests! {
            @each [$(#[$attribute])*] $device;
            encodings($tolerance)
            awkward_shapes($tolerance)
            fused_projections($tolerance)
            attention($tolerance)
            whole_model($tolerance)
            sampler()
            draws_follow_the_softmax()
            replay()
            steps_queued_ahead()
            drafts()
            faults_stay_in_their_row()
            malformed_input_is_refused()
            same_answer()
        }
    };
    (@each $attributes:tt $device:expr; $($name:ident $arguments:tt)*) => {
        $($crate::backend_tests! { @one $attributes $device; $name $arguments })*
    };
    (@one [$($attribute:tt)*] $device:expr; $name:ident($($argument:expr)?)) => {
        #[test]
        $($attribute)*
        fn $name() {
            $crate::$name(&$device $(, $argument)?);
        }
    };
}
