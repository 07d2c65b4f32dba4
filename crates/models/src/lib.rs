//! Volano's model families.
