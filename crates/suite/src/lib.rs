//! The tests that every Volano back end must pass.
