//! Volano's CPU back end.
