//! Reads model files for Volano.
