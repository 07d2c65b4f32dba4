//! Volano's scheduler.
