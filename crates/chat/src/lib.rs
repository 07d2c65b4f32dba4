//! Text in and text out for Volano.
